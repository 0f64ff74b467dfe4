"""Trying one change at a time on a compiled model: what the explorer's widgets do.

The `explorer` attempts or keeps a `change`. It knows each `kernel`'s trials, and has `bench` time new ones.
"""
