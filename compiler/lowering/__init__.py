"""Lowers ops to Triton expressions. `compiler.kernels` prints those as source.

- `value` is an expression over Triton blocks, and `functions` has the math functions on those.
- `index` is a self-simplifying integer expression, and `memory` has the masked loads and stores.
- `evaluator` gives the value of any node at any position, using the op table in `ops`.
- `epilogue_index` propagates an anchor's position through its epilogue.
"""
