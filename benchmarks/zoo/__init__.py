"""Compiles one small model of each family: `python -m benchmarks.zoo --help`.

The `command` hands the `models` to `workers`, which put each through a `trial`. The `from_*` modules list each
library's families, and `pruning` cuts a vision model down to a block for each stage.
"""
