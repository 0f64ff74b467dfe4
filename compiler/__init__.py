"""Turns a model into Triton kernels and runs them. Knows nothing of search or notebooks.

Each folder imports only those before it: support, ir, lowering, passes, fusion, kernels, build, runtime, verify,
capture, engine, frontend, saved. Start at `engine/pipeline.py` for compiling, and at `frontend/dispatch.py` for a call.
"""
