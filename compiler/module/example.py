"""The call that a model is compiled for."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from compiler.capture.autocast import autocasting, current_autocast
from compiler.capture.structure import flatten
from compiler.graph import TensorType
from compiler.module.rehearsal import Rehearsal
from compiler.tensors import is_plain_tensor, storage_address
from compiler.torch_private import has_pre_hooks


class Example:
    """A copy of a call's arguments, which the user remains free to overwrite, and its autocast state."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool) -> None:
        self.trains = trains
        """Whether a backward pass is compiled with it."""
        self.autocast = current_autocast()
        self._is_inference = torch.is_inference_mode_enabled()
        self.args, self.kwargs = _copied((args, kwargs))

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        with autocasting(self.autocast), torch.inference_mode(self._is_inference), torch.no_grad():
            yield


def _copied(value: Any) -> Any:
    """Tensors that share memory, or lie within another kind of object, stay the user's: a rehearsal protects them."""
    sharers = Counter(storage_address(tensor) for tensor in flatten(value)[1] if _is_copyable(tensor))
    enclosed = {id(tensor) for leaf in _leaves(value) if not isinstance(leaf, Tensor) for tensor in flatten(leaf)[1]}
    copies: dict[int, Tensor] = {}

    def visit(item: Any) -> Any:
        if type(item) in (tuple, list):
            return type(item)(map(visit, item))
        if type(item) is dict:
            return {name: visit(part) for name, part in item.items()}
        if not _is_copyable(item) or sharers[storage_address(item)] > 1 or id(item) in enclosed:
            return item
        if id(item) not in copies:
            copies[id(item)] = _copy(item)
        return copies[id(item)]

    return visit(value)


def _is_copyable(value: Any) -> bool:
    return type(value) is Tensor and is_plain_tensor(value)


def _copy(tensor: Tensor) -> Tensor:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        span = tensor.as_strided((TensorType.of(tensor).extent,), (1,)).clone()
        return span.as_strided(tensor.shape, tensor.stride()).detach().requires_grad_(tensor.requires_grad)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _leaves(item)
    else:
        yield value


class _Reached(BaseException):
    """Carries the arguments out of `forward`, past any `except Exception` of the model's."""


def as_forward_sees(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A module's own pre-hooks, or its `__call__`, may change the arguments on their way to `forward`."""
    if not isinstance(model, nn.Module) or not (has_pre_hooks(model) or type(model).__call__ is not nn.Module.__call__):
        return args, kwargs

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Reached(args, kwargs)

    rehearsal = Rehearsal(model, args, kwargs)
    try:
        with rehearsal.run(), rehearsal.journal:
            vars(model)["forward"] = stop
            model(*args, **kwargs)
    except _Reached as reached:
        return reached.args[0], reached.args[1]
    return args, kwargs
