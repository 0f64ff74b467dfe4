"""Batched gradients, as for a Jacobian. A compiled backward pass takes one at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from compiler.support.torch_private import is_batched

Gradients = Sequence[Tensor | None]

# Both kinds of vmap loop over an op that has no rule of its own, if it is from one tensor to another.
_library = torch.library.Library("nbtune", "FRAGMENT")
_library.define("for_each(Tensor packed) -> Tensor")
_current = threading.local()
_library.impl("for_each", lambda packed: _current.function(packed), "CompositeExplicitAutograd")


def for_each_in_batch(backward: Callable[[Gradients], Gradients], tangents: Gradients) -> Gradients:
    if not any(each is not None and is_batched(each) for each in tangents):
        return backward(tangents)
    layout: list[Tensor | None] = []

    def one(packed: Tensor) -> Tensor:
        layout[:] = backward(_unpack(packed, tangents))
        return _pack(layout)

    _current.function = one
    try:
        return _unpack(torch.ops.nbtune.for_each(_pack(tangents)), layout)
    finally:
        del _current.function


def _pack(tensors: Gradients) -> Tensor:
    return torch.cat([each.reshape(-1).double() for each in tensors if each is not None])


def _unpack(packed: Tensor, like: Gradients) -> Gradients:
    parts = iter(packed.split([each.numel() for each in like if each is not None]))
    return [None if each is None else next(parts).reshape(each.shape).to(each.dtype) for each in like]
