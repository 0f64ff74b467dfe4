"""One captured graph with its backward pass, as two CUDA graphs behind an autograd function.

`joint` reads both passes into one graph, with what `checkpoints` asks to compute again. `executable` runs its plan in
two halves, `program` moves each call's tensors in and out, and `function` shows that to autograd. Which calls train,
and how their gradients are checked, is in `compiler.frontend.training`.
"""
