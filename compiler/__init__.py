"""Turns a model into Triton kernels and runs them. Knows nothing of search or notebooks."""
