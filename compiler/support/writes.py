"""Stops eager code before it writes to a tensor of the user's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from compiler.support.draws import Drawing, private_draws
from compiler.support.tensors import storage_address
from compiler.support.torch_private import TorchDispatchMode, is_zero_tensor, pytree, written_by


class EffectError(Exception):
    """A trial run of the user's code was about to have a side effect."""


class WriteGuard(TorchDispatchMode):
    """Allows writes only to the `private` tensors, and to those that are made under it."""

    supports_higher_order_operators = True

    def __init__(self, private: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self._private = _addresses(list(private))
        self._fresh: set[int] = set()
        self.saw_nested = False
        self.written: set[int] = set()
        """The storage addresses of the private tensors that were written to."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        targets = _addresses(written_by(func, args, kwargs))
        if targets - self._private - self._fresh:
            raise EffectError(f"{func} writes to a tensor that outlives the call")
        self.written |= targets & self._private
        result = func(*args, **kwargs)
        self.saw_nested |= isinstance(result, Tensor) and result.is_nested
        is_literal = func is torch.ops.aten.lift_fresh.default
        self._fresh |= _addresses(result) - (set() if is_literal else _addresses((args, kwargs)) - targets)
        return result


@contextlib.contextmanager
def no_effects() -> Iterator[None]:
    """Raises `EffectError` on a write to an existing tensor, or on a random draw."""
    with private_draws(), WriteGuard(), _NoDraws():
        yield


class _NoDraws(Drawing):
    def __torch_dispatch__(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        result = super().__torch_dispatch__(*args, **kwargs)
        if self.count:
            raise EffectError("it draws random numbers")
        return result


def _addresses(values: Any) -> set[int]:
    tensors = [leaf for leaf in pytree.tree_leaves(values) if type(leaf) in (Tensor, torch.nn.Parameter)]
    plain = [each for each in tensors if not is_zero_tensor(each)]
    return {storage_address(each) for each in plain if each.layout == torch.strided and not each.is_nested} - {0}
