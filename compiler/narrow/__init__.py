"""Narrow numbers on request: the formats, the layers that can take one, and the graph that results.

`compiler.engine.narrowing` picks a format for each layer.
"""
