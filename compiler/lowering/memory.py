"""Masked loads and stores."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from compiler.lowering.index import Index
from compiler.lowering.value import FLOAT8, Axis, Value, all_of, apply, counter


@dataclass(frozen=True)
class Guard:
    """An access happens only where `0 <= index < size`."""

    index: Index
    size: int

    @property
    def never_holds(self) -> bool:
        return self.index.high < 0 or self.index.low >= self.size

    def conditions(self) -> list[Value]:
        lower = [self.index.value() >= 0] if self.index.low < 0 else []
        upper = [_below(self.index.value(), self.size)] if self.index.high >= self.size else []
        return lower + upper


Guards = tuple[Guard, ...]


def needed(guards: Iterable[Guard]) -> Guards:
    """Those that can fail."""
    return tuple(guard for guard in guards if guard.conditions())


def holds(guards: Iterable[Guard]) -> Value | None:
    """Where all guards hold, or None if that is everywhere."""
    return all_of(condition for guard in guards for condition in guard.conditions())


def mask_for(guards: Guards, axes: frozenset[Axis]) -> Value | None:
    """The guards, and the bounds of every ragged axis that they or the access depend on."""
    conditions = [condition for guard in guards for condition in guard.conditions()]
    involved = sorted(axes.union(*(condition.axes for condition in conditions)), key=lambda axis: axis.name)
    return all_of([*(_below(counter(axis), axis.size) for axis in involved if axis.is_ragged), *conditions])


def load(pointer: str, dtype: torch.dtype, offset: Index, guards: Guards = (), cover: Iterable[Axis] = ()) -> Value:
    """Read in the tensor's own dtype, with zeros where masked. The result spans at least `cover`."""
    address, mask = _access(offset, guards, frozenset(cover))
    stored = _storage_type(dtype)
    if mask is None:
        loaded = apply(f"tl.load({pointer} + {{0}})", address, dtype=stored)
    else:
        loaded = apply(
            f"tl.load({pointer} + {{0}}, {{1}}, other={0.0 if dtype == FLOAT8 else 0})", address, mask, dtype=stored
        )
    return replace(loaded, role="load").to(dtype)


def store(pointer: str, dtype: torch.dtype, offset: Index, value: Value) -> Value:
    address, mask = _access(offset, (), value.axes)
    stored = value.to(dtype).to(_storage_type(dtype))
    if mask is None:
        return statement(f"tl.store({pointer} + {{0}}, {{1}})", address, stored)
    return statement(f"tl.store({pointer} + {{0}}, {{1}}, {{2}})", address, stored, mask)


def statement(template: str, *args: Value) -> Value:
    return replace(apply(template, *args), role="statement")


def _spread(value: Value, axes: Iterable[Axis]) -> Value:
    """An integer broadcast over block axes that it does not depend on."""
    for axis in sorted(set(axes) - value.axes, key=lambda axis: axis.name):
        if axis.is_block:
            value = replace(apply("{0} + 0 * {1}", value, counter(axis)), role="index")
    return value


def _access(offset: Index, guards: Guards, cover: frozenset[Axis]) -> tuple[Value, Value | None]:
    address = offset.value()
    mask = mask_for(guards, address.axes | cover)
    return _spread(address, cover | (mask.axes if mask else frozenset())), mask


def _storage_type(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype


def _below(index: Value, size: int) -> Value:
    # The size is printed as it is: a 32-bit constant would wrap where offsets have 64 bits.
    return apply(f"{{0}} < {size}", index, dtype=torch.bool)
