"""From a model to functional ATen graphs.

`dynamo`, or for a frozen model `export`, traces it to graphs of torch calls. A `runner` compiles each of those:
`lowering` traces it again, to ATen ops, and `fx_import` reads that into the `Graph` that a `Program` is made from.
`decompositions`, `attention_op`, `fused_layers` and `known_masks` decide which ops come out. `origins` and `places`
find the user's lines, and `structure` takes the tensors out of arguments and results.
"""
