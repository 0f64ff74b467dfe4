"""Compiles the graphs that `torch.compile` hands over, for each set of weights.

`compiled_graph` is what Dynamo calls. It reads the `dynamo_graph` and the `options` once, and has `specializing`
compile it: in buckets if it has symbols, and else for each shape. `telling` holds the reports.
"""
