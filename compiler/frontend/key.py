"""All about a call that a compiled graph takes for granted. Every call pays for this file."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compiler.frontend.reachable import Reachable
from compiler.support.autocast import current_autocast
from compiler.support.structure import flatten
from compiler.support.torch_private import default_device, library_flags

_default_dtype = torch.get_default_dtype


def call_key(args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> tuple[Hashable, Sequence[Tensor]]:
    """The key, and the call's distinct tensors in the order of `flatten`.

    Overlap is not part of it: only a graph that writes to its inputs cares, and that one looks for itself.
    """
    key: list[Any] = [training, current_autocast(), library_flags(), _default_dtype(), default_device()]
    tensors: Sequence[Tensor] = args
    if kwargs or not _are_distinct_tensors(args):
        structure, tensors = flatten((args, kwargs))
        key.append(structure)
    for tensor in tensors:
        if tensor.__dict__:  # Only Dynamo's guards can tell which of its attributes matter.
            key.append("attributes")
        try:
            key += (
                type(tensor),
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
                tensor.device,
                tensor.is_conj(),
                tensor.is_neg(),
            )
        except RuntimeError:  # Sparse and nested tensors lack strides or a shape.
            key += type(tensor), tensor.layout
    return tuple(key), tensors


def is_trained(owner: nn.Module | None, forward: Callable[..., Any]) -> bool:
    """Whether a call with gradients enabled is meant for training, and not one that forgot `no_grad()`."""
    for module in Reachable(forward, enter_modules=False).modules if owner is None else (owner,):
        if module.training and any(parameter.requires_grad for parameter in module.parameters()):
            return True
    return False


def _are_distinct_tensors(args: tuple[Any, ...]) -> bool:
    if len(args) == 1:
        return type(args[0]) is Tensor
    return len({id(arg) for arg in args if type(arg) is Tensor}) == len(args)
