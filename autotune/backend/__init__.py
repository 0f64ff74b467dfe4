"""Compiles the graphs that `torch.compile` hands over, for each concrete shape and each set of weights.

`compiled_graph` is what Dynamo calls. It reads the `dynamo_graph` and the `options` once, and has `specializing`
compile it for each shape and set of weights. `telling` holds their reports.
"""
