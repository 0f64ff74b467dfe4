"""All about a call that a compiled graph takes for granted. Every call pays for this file."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compiler.frontend.dynamo.varying import has_attributes
from compiler.frontend.reachable import Reachable
from compiler.support.autocast import current_autocast
from compiler.support.structure import Structure, flatten
from compiler.support.torch_private import default_device, library_flags

_TENSOR_FACTS = 7  # In a key. The second and third are the shape and the strides.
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
        if tensor.__dict__ and has_attributes(tensor):  # Only Dynamo's guards can tell which of its attributes matter.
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


def without_sizes(key: Any, tensors: Sequence[Tensor]) -> Hashable:
    """The rest of a call's key, if its tensors are strided and have no attributes."""
    rest, start = list(key), len(key) - _TENSOR_FACTS * len(tensors)
    rest[start + 1 :: _TENSOR_FACTS] = rest[start + 2 :: _TENSOR_FACTS] = [None] * len(tensors)
    return tuple(rest)


def family_key(structure: Structure, tensors: Sequence[Tensor], training: bool) -> Hashable:
    """The same for calls that differ only in their sizes and strides. `structure` should be without its floats."""
    kinds = [(type(each), each.dim(), each.dtype, each.device) for each in tensors]
    return call_key((), {}, training)[0], structure, *kinds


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
