"""The two ops that `sort` and `topk` become. Each is defined by torch's own, so in ATen it is exactly eager.

Their last argument names the order of ties and NaN that a kernel is to give. ATen ignores it.
"""

import torch
from torch import Tensor

LEADERS, RANKS = "nbtune.leaders", "nbtune.ranks"

STABLE, BY_BITS = "stable", "by_bits"
"""Both keep ties in place, and take the zeros for equal. In the first, every NaN is greatest. In the second, as in a
radix sort, a NaN's bits place it beyond the infinity of its sign."""
NETWORK = "network"
"""What a bitonic network of `NETWORK_WIDTH` lanes leaves. The zeros are equal, and every NaN is greatest."""
SELECTED, SELECTED_NETWORK = "selected", "selected_network"
"""A radix select lists what beats the last result and then what equals it, each by position. Here -0.0 is below 0.0.
In the second, the network then sorts that list."""
NETWORK_WIDTH = 32


def leaders(source: Tensor, dim: int, count: int, descending: bool, order: str) -> Tensor:
    """The indices of `topk` or of an unstable `sort`, and zeros for the rest of each row."""
    if order == NETWORK:
        indices = source.sort(dim, descending).indices
    else:
        indices = source.topk(count, dim, descending, sorted=order == SELECTED_NETWORK).indices
    return source.new_zeros(source.shape, dtype=torch.int16).slice_scatter(indices.to(torch.int16), dim, 0, count)


def ranks(source: Tensor, dim: int, descending: bool, stable: bool, order: str) -> Tensor:
    """Where `sort` moves each element. `source` repeats a row along `dim - 1`, once for each of its elements."""
    indices = source.select(dim - 1, 0).sort(stable=stable, dim=dim - 1, descending=descending).indices
    return indices.argsort(dim - 1).int()
