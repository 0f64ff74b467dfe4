"""Batched gradients, as for a Jacobian. A compiled backward pass takes one at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from compiler.engine.training_program import Gradients

Tangents = Sequence[Tensor | None]

# Both kinds of vmap loop over an op that has no rule of its own, if it is from one tensor to another.
_library = torch.library.Library("nbtune", "FRAGMENT")
_library.define("for_each(Tensor packed) -> Tensor")
_current = threading.local()
_library.impl("for_each", lambda packed: _current.function(packed), "CompositeExplicitAutograd")


def for_each_in_batch(backward: Callable[[Tangents], Gradients], tangents: Tangents) -> Gradients:
    last: Gradients = {}

    def one(packed: Tensor) -> Tensor:
        last.update(backward(_unpack(packed, tangents)))
        return _pack(list(last.values()))

    _current.function = one
    try:
        found = _unpack(torch.ops.nbtune.for_each(_pack(tangents)), list(last.values()))
    finally:
        del _current.function
    return {place: each for place, each in zip(last, found, strict=True) if each is not None}


def _pack(tensors: Tangents) -> Tensor:
    return torch.cat([each.reshape(-1).double() for each in tensors if each is not None])


def _unpack(packed: Tensor, like: Tangents) -> Tangents:
    parts = iter(packed.split([each.numel() for each in like if each is not None]))
    return [None if each is None else next(parts).reshape(each.shape).to(each.dtype) for each in like]
