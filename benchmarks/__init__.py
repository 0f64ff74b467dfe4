"""Times nbtune beside eager and Inductor: `python -m benchmarks --help`.

The `command` makes a `job` of each of the `workloads`, whose measurements run in `processes` that take turns on the
GPU: `ours`, `inductor` and `loading`, on a `subject`, with `guards`, `memory` and `profiling` as options ask. Their
figures go to `results`, and `summary` prints them. `tables` writes them into the docs, with a `chart`. Each other
module is a command of its own.
"""
