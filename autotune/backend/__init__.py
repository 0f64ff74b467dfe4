"""Compiles the graphs that `torch.compile` hands over, for each concrete shape and each set of weights.

`compiled_graph` is what Dynamo calls. It reads the `dynamo_graph` and the `options` once, and keeps a `specialization`
for each shape, in `layers` by their weights. `telling` holds their reports.
"""
