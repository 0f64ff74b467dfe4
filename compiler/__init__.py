"""Turns a model into Triton kernels and runs them. Knows nothing of search or notebooks.

A call of a compiled `module` goes this way:

1. `capture` makes a `graph` of it, and a `program` stands for that graph from then on.
2. In `planning`, `passes` simplify the graph, and `fusion` divides it into a `plan` with a `spec` for each kernel.
3. `kernels` offers each spec's candidates. They come from `anchors`, which write Triton with `codegen` and `ops`.
4. `assembly` has them built by `build`, and checks them by `accuracy` against a `reference`.
5. `runtime` runs them.

`training` adds a backward pass to this, and `saved` keeps a graph and its weights in a file.
"""
