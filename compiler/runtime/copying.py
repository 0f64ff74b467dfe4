"""Copies hundreds of tensors in a few launches."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from compiler.support.torch_private import copy_each, multiply_each, zero_each

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float64, torch.float32, *_HALVES)


def _batches(tensors: Sequence[Tensor]) -> dict[torch.dtype, list[int]]:
    places = defaultdict(list)
    for place, tensor in enumerate(tensors):
        places[tensor.dtype].append(place)
    return places


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if len(targets) == 1:  # Most calls, for which a microsecond counts.
        targets[0].copy_(sources[0])
        return
    for dtype, places in _batches(targets).items():
        if len(places) > 1 and dtype in _HALVES:  # As floats they would be widened, which changes a NaN's bits.
            bits = [[tensors[place].view(torch.int16) for place in places] for tensors in (targets, sources)]
            copy_each(bits[0], bits[1])
        elif len(places) > 1 and (dtype in _FLOATS or dtype == torch.int64):
            copy_each([targets[place] for place in places], [sources[place] for place in places])
        else:
            for place in places:
                targets[place].copy_(sources[place])


def zero_all(tensors: Sequence[Tensor]) -> None:
    for places in _batches(tensors).values():
        zero_each([tensors[place] for place in places])


def clone_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each in memory of its own, and in its layout."""
    clones = list(tensors)
    for dtype, places in _batches(tensors).items():
        batch = [tensors[place] for place in places]
        is_batched = len(batch) > 1 and dtype in _FLOATS  # Torch has no batched clone.
        made = multiply_each(batch, 1) if is_batched else [tensor.clone() for tensor in batch]
        for place, clone in zip(places, made, strict=True):
            clones[place] = clone
    return clones
