"""The op table: each op's lowering to Triton expressions. An op with no row stays in ATen.

`table` joins the rows at the end of `pointwise`, `maps`, `lookups`, `windows` and `reductions`. `rule` is the row type.
"""
