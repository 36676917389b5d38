"""The machine that we run on: its CPU, its programs and our child processes."""
