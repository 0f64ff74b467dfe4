"""The op table: each op's lowering to Triton expressions. An op with no row stays in ATen.

`table` joins the rows that end the other files. `rule` is the row type.
"""
