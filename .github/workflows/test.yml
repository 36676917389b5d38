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

  # These runners have KVM, so this is where Firecracker is timed.
  bench:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          # The benchmark installs the first release beside this commit.
          fetch-depth: 0
      - run: sudo make bench BACKEND=firecracker
      - uses: actions/upload-artifact@v4
        with:
          name: bench
          path: bench.*
