"""The call that a model is compiled for."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.frontend.libraries import is_unused_cache
from compiler.runtime.cuda_graph import is_capturing
from compiler.support.autocast import autocasting, current_autocast
from compiler.support.structure import flatten
from compiler.support.tensors import copy_of, is_plain_tensor, storage_address
from compiler.support.torch_private import version_of
from compiler.verify.accuracy import are_constant


class Example:
    """A copy of a call's arguments, which the user remains free to overwrite, and the modes that it was made under."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool) -> None:
        self.trains = trains
        """Whether a backward pass is compiled with it."""
        self.has_gradients = torch.is_grad_enabled()
        self._autocast, self._is_inference = current_autocast(), torch.is_inference_mode_enabled()
        self.args, self.kwargs = _copied((args, kwargs))

    def like(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Example:
        """Another call under the same modes."""
        other = copy.copy(self)
        other.args, other.kwargs = _copied((args, kwargs))
        return other

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Gradients are enabled only for training."""
        with autocasting(self._autocast), torch.inference_mode(self._is_inference), torch.set_grad_enabled(self.trains):
            yield


class FirstVariedCall:
    """Any kernel is right on zeros. So after a constant example, the first call with varied values is checked too."""

    def __init__(self) -> None:
        self._last: list[tuple[weakref.ref[Tensor], int]] = []

    @staticmethod
    def after(example: Sequence[Tensor]) -> FirstVariedCall | None:
        return FirstVariedCall() if are_constant(_readable(example)) else None

    def is_this(self, tensors: Sequence[Tensor]) -> bool:
        # Looking waits for the GPU, which a benchmark's loop over one tensor is spared.
        versions = [-1 if each.is_inference() else version_of(each) for each in tensors]
        pairs = zip(self._last, tensors, versions, strict=False)
        if self._last and all(last() is each and old == new >= 0 for (last, old), each, new in pairs):
            return False
        if is_capturing():
            return False
        self._last = list(zip(map(weakref.ref, tensors), versions, strict=True))
        return not are_constant(_readable(tensors))


def _readable(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each for each in tensors if type(each) is Tensor and is_plain_tensor(each) and not each.is_meta]


def _copied(value: Any) -> Any:
    """Tensors that share memory, or lie within another kind of object, stay the user's."""
    sharers = Counter(storage_address(tensor) for tensor in flatten(value)[1] if _is_copyable(tensor))
    enclosed = {id(tensor) for leaf in _leaves(value) if not isinstance(leaf, Tensor) for tensor in flatten(leaf)[1]}
    copies: dict[int, Tensor] = {}

    def visit(item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(visit, item))
        if type(item) is dict:
            return {name: visit(part) for name, part in item.items()}
        if is_unused_cache(item):
            return copy.deepcopy(item)
        if not _is_copyable(item) or sharers[storage_address(item)] > 1 or id(item) in enclosed:
            return item
        if id(item) not in copies:
            copies[id(item)] = copy_of(item).requires_grad_(item.requires_grad)
        return copies[id(item)]

    return visit(value)


def _is_copyable(value: Any) -> bool:
    return type(value) is Tensor and is_plain_tensor(value)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _leaves(item)
    else:
        yield value
