"""From Dynamo's FX graph to the IR.

`aten_tracing` traces it again, to functional ATen ops, and `fx_import` reads that into a `Graph`. `joint` does so for a
forward and a backward pass together, and honours `checkpoints`. `decompositions`, `fused_layers`, `known_masks` and
`writing_ops` decide which ops come out, and `subclasses` leaves only plain tensors. `repeats` spares the tracing of
calls that recur. `checkpoint_private` lets a checkpoint in Dynamo's graph run as eager's does.
`origins` and `places` find the user's lines. `fx_graphs` and `ancestry` inspect FX graphs.

`symbolic` does the same as `fx_import` for a graph whose sizes vary, and `ones` says whether that graph may serve
a size of 1. There, attention in training stays one op (`deferred_attention`) until a bucket has sizes for it
(`library_attention`).

`deferred` holds the calls that a training step leaves for later.
"""
