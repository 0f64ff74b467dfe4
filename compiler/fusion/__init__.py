"""Divides a graph into kernels, and decides what lies in memory and how.

`planner.make_plan` simplifies the graph, and then takes three steps:

1. `groups` gives each anchor the ops that follow from it. `attention` finds the anchors that are written by hand.
2. `storage` gives a buffer to each value that a reader needs in memory. `demands` says which layouts will do for
   an anchor, and `strides` which views are free in a layout.
3. `planner` cuts each group out as a `KernelSpec`, and puts the steps in order.
"""
