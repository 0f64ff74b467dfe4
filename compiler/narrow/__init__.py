"""Narrow numbers on request: the formats, the layers that can take one, and the graph that results.

`layers` finds the linear layers, `weights` narrows their matrices to one of the `formats`, and `rewrite` has the graph
read those. `distance` measures the error. `compiler.engine.narrowing` picks a format for each layer.
"""
