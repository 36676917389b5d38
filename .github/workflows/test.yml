name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        backend: [firecracker, qemu]
    steps:
      - uses: actions/checkout@v4
        with:
          # One test runs an earlier release, to open what it stored.
          fetch-depth: 0
      # Only root can use Firecracker's jailer, and build images inside the tests' namespaces.
      - run: sudo make test SLOW=all BACKEND=${{ matrix.backend }}
