"""One captured graph with its backward pass, as two CUDA graphs behind an autograd function."""
