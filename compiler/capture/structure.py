"""Nested arguments and results, split into their tensors and a hashable description of the rest."""

from __future__ import annotations

import dataclasses
import enum
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

Structure = tuple[Any, ...]
"""A kind, then what that kind needs. Equal structures differ only in their tensors."""

_CONSTANTS = frozenset(
    {type(None), bool, int, str, bytes, range, type(...), torch.Size}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_BY_IDENTITY = (nn.Module, type, enum.Enum, types.BuiltinFunctionType, torch.Generator)
_MAX_DEPTH = 24


def flatten(value: Any, distinct: bool = True) -> tuple[Structure, list[Tensor]]:
    """If `distinct`, a tensor that occurs twice is listed once."""
    splitter = _Splitter(distinct)
    return splitter.visit(value, 0), splitter.tensors


def tensors_in(value: Any) -> list[Tensor]:
    return flatten(value, distinct=False)[1]


def containers_in(value: Any) -> list[Any]:
    """The mutable objects that `builder` would make anew."""
    splitter = _Splitter(distinct=True)
    splitter.visit(value, 0)
    return list(splitter.containers.values())


def is_record(value: Any) -> bool:
    """Whether this is an instance of someone's own class, with its state in its attributes."""
    library = str(type(value).__module__).partition(".")[0]
    is_foreign = library in sys.stdlib_module_names or library in ("torch", "numpy", "compiler")
    return type(value) is types.SimpleNamespace or (not is_foreign and hasattr(value, "__dict__"))


class _Splitter:
    def __init__(self, distinct: bool) -> None:
        self.tensors: list[Tensor] = []
        self.containers: dict[int, Any] = {}
        self._distinct = distinct
        self._positions: dict[int, int] = {}

    def visit(self, value: Any, depth: int) -> Structure:
        kind = type(value)
        if kind in _CONSTANTS:
            return ("constant", kind, value)
        if isinstance(value, Tensor):
            position = self._positions.setdefault(id(value), len(self.tensors)) if self._distinct else len(self.tensors)
            if position == len(self.tensors):
                self.tensors.append(value)
            return ("tensor", position)
        if kind is float:
            return ("float", value.hex())  # NaN does not equal itself, and -0.0 equals 0.0.
        if isinstance(value, numpy.generic):
            return ("constant", kind, value)
        if depth < _MAX_DEPTH:
            if isinstance(value, list):
                self.containers[id(value)] = value
            if isinstance(value, tuple | list):
                return ("sequence", kind, tuple([self.visit(item, depth + 1) for item in value]))
            if isinstance(value, _BY_IDENTITY):
                return ("shared", _Same(value))
            if id(value) not in self.containers and (isinstance(value, dict) or _attributes(value) is not None):
                self.containers[id(value)] = value
                items = self._items(value, depth) if isinstance(value, dict) else ()
                return ("object", kind, items, self._items(_attributes(value) or {}, depth))
        return ("opaque", kind, tuple(value.shape) if hasattr(value, "__array_interface__") else None)

    def _items(self, mapping: dict[Any, Any], depth: int) -> tuple[Any, ...]:
        return tuple([(name, self.visit(item, depth + 1)) for name, item in mapping.items()])


class _Same:
    """Compares by identity, whatever the value's own idea of equality."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _attributes(value: Any) -> dict[str, Any] | None:
    if is_record(value):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


class NotRebuildableError(Exception):
    def __init__(self, kind: type) -> None:
        super().__init__(f"an object of type {kind.__name__}")


def builder(structure: Structure) -> Callable[[Sequence[Tensor]], Any]:
    """The inverse of `flatten`, prepared once so that each use is quick."""
    match structure:
        case ("tensor", position):
            return lambda tensors: tensors[position]
        case ("constant", _, value):
            return lambda tensors: value
        case ("float", text):
            number = float.fromhex(text)
            return lambda tensors: number
        case ("shared", same) if not isinstance(same.value, nn.Module | torch.Generator):
            return lambda tensors: same.value
        case ("sequence", kind, items):
            make, parts = _sequence_maker(kind), [builder(item) for item in items]
            return lambda tensors: make([part(tensors) for part in parts])
        case ("object", kind, items, attributes):
            return _object_builder(kind, items, attributes)
    raise NotRebuildableError(type(structure[1].value) if structure[0] == "shared" else structure[1])


def _sequence_maker(kind: Any) -> Callable[[list[Any]], Any]:
    if hasattr(kind, "_make"):
        return kind._make
    if kind in (tuple, list) or hasattr(kind, "n_sequence_fields"):
        return kind
    raise NotRebuildableError(kind)


def _object_builder(kind: Any, items: Structure, attributes: Structure) -> Callable[[Sequence[Tensor]], Any]:
    base: Any = next(base for base in kind.__mro__ if base.__module__ in ("builtins", "collections", "types"))
    has_hidden_state = any(vars(cls).get("__slots__") for cls in kind.__mro__) and not dataclasses.is_dataclass(kind)
    if base not in (object, dict, OrderedDict, types.SimpleNamespace) or has_hidden_state:
        raise NotRebuildableError(kind)
    item_parts = [(name, builder(item)) for name, item in items]
    attribute_parts = [(name, builder(item)) for name, item in attributes]

    def build(tensors: Sequence[Tensor]) -> Any:
        # No `__init__`: the model has run it already, and it need not be safe to run twice.
        result = base.__new__(kind)
        for name, part in item_parts:
            base.__setitem__(result, name, part(tensors))
        for name, part in attribute_parts:
            object.__setattr__(result, name, part(tensors))
        return result

    return build
