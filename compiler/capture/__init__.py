"""From Dynamo's FX graph to the IR.

`aten_tracing` traces it again, to functional ATen ops, and `fx_import` reads that into a `Graph`. `joint` does so for a
forward and a backward pass together. `decompositions`, `fused_layers` and `known_masks` decide which ops come out.
`repeats` spares the tracing of calls that recur. `origins` and `places` find the user's lines.
`symbolic` does the same as `fx_import` for a graph whose sizes vary, and `ones` says whether that graph may serve
a size of 1. `deferred` holds the calls that a training step leaves for later.
"""
