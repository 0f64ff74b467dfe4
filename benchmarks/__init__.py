"""Times nbtune beside eager and Inductor: `python -m benchmarks --help`."""
