"""Graph rewrites that bring a captured graph to the few forms that fusion knows.

`simplify` runs them through a `builder`, which copies the graph node by node. They are of two sorts:

- A rewrite of one op is a row in a table, such as those at the end of `views`, `parts`, `reductions` and `gemm`.
  A graph with a backward pass also gets those of `training_norms`, `training_layouts` and `convolution_backward`.
- `folding` (of batch norms), `heads`, `projections`, `gemv`, `cats`, `biases`, `mask_tiles` and `one_query` look at a
  whole inference graph, and return a rewrite for each node that they chose. Training has `rematerialization` instead.

Some files only answer questions: `phases` which nodes depend on weights alone, `handwritten` where attention is spelled
out, `likely_strides` how a tensor will lie in memory, and `narrow_weights` which GEMMs widen a weight as they load it.
The engine applies `host_inputs` and `unread_draws` itself, before the rest.
"""
