"""Graph rewrites that bring a captured graph to the few forms that fusion knows.

`simplify` runs them through a `builder`, which copies the graph node by node. They are of two sorts:

- A rewrite of one op is a row in a table at the end of `views`, `parts`, `reductions`, `gemm` or `masks`.
  A graph with a backward pass also gets those of `training_norms`, `training_layouts` and `convolution_backward`.
- `folding` (of batch norms), `heads`, `projections`, `biases` and `mask_tiles` look at the whole graph, and return a
  rewrite for each node that they chose. They ask `phases` which nodes depend on weights alone, and `handwritten` where
  attention is spelled out.
"""
