"""Compiles the graphs that `torch.compile` hands over, for each concrete shape and each set of weights."""
