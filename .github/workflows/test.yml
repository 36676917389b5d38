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
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        backend: [firecracker, qemu]
    steps:
      - uses: actions/checkout@v4
      - name: Allow KVM and user namespaces
        run: |
          sudo chmod 666 /dev/kvm
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test BACKEND=${{ matrix.backend }}
