"""Partitions a graph into kernels, and decides which values are stored and in which layout.

`planner.fuse` takes a simplified graph through three steps:

1. `groups` fuses each anchor with its epilogue. `attention` pattern-matches attention that is written by hand.
2. `storage` gives a buffer to each value that must be in memory. `demands` says which layouts an anchor accepts,
   and `strides` which views are free in a layout.
3. `planner` cuts each group out as a `spec`, and orders the steps into a `plan`.

`cats` and `scatters` look at the result of the first two for copies that a write in place would save. If they find
any, those steps run again.
"""
