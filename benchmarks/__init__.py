"""The project's benchmarks. Run `python -m benchmarks --help`."""
