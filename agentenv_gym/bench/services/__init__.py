"""Real servers on loopback, and a proxy that spoils them, for the benchmarks and the tests."""
