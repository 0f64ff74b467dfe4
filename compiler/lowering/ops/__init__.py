"""What each op means: its lowering to Triton expressions, and how ATen runs it.

`table` maps an op's name to its `lowering`, from the rows at the end of `pointwise`, `maps`, `lookups`, `windows`
and `reductions`. An op with no row stays in ATen. `aten` runs any node there, and defines the `nbtune.*` ops.
"""
