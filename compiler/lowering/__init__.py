"""Index arithmetic, expressions and the one emitter that prints them as Triton.

From the bottom up:

- `value` is an expression over Triton blocks, and `functions` the mathematics on those.
- `index` is an integer expression that simplifies itself, and `memory` the masked loads and stores at one.
- `evaluator` gives the value of any node at any position, by the lowerings in `compiler.lowering.ops`.
  `homes` finds the positions that an epilogue works on.
- `emitter` prints values as lines. `writer` adds what all kernels share, and ends in a `source`.
"""
