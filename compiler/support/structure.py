"""Nested arguments and results, split into their tensors and a hashable description of the rest."""

from __future__ import annotations

import dataclasses
import enum
import operator
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

Structure = tuple[Any, ...]
"""A tuple of a kind and its fields. Two values with equal structures differ only in their tensors."""

_CONSTANTS = frozenset(
    {type(None), bool, int, str, bytes, range, type(...), torch.Size}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_BY_IDENTITY = (nn.Module, type, enum.Enum, types.BuiltinFunctionType, torch.Generator)
_MAX_DEPTH = 24


def flatten(value: Any) -> tuple[Structure, list[Tensor]]:
    """Splits a value into its structure and its tensors. A tensor that occurs twice is listed once."""
    splitter = _Splitter()
    return splitter.visit(value, 0), splitter.tensors


def tensors_in(value: Any, within: tuple[int, ...] = ()) -> list[Tensor]:
    """All tensors in a value, repeats included, so that two results line up even if only one repeats a tensor."""
    if isinstance(value, Tensor):
        return [value]
    if type(value) in _CONSTANTS or isinstance(value, _BY_IDENTITY) or id(value) in within or len(within) >= _MAX_DEPTH:
        return []
    if isinstance(value, tuple | list):
        parts = list(value)
    else:
        parts = list(value.values()) if isinstance(value, dict) else []
        parts += [part for name, part in (attributes_of(value) or {}).items() if not (parts and name in value)]
    return [tensor for part in parts for tensor in tensors_in(part, (*within, id(value)))]


def containers_in(value: Any) -> list[Any]:
    """The mutable objects that `builder` would make anew."""
    splitter = _Splitter()
    splitter.visit(value, 0)
    return [container for _, container in splitter.containers.values()]


def floats_in(structure: Structure) -> list[str]:
    if structure[:1] == ("float",) and type(structure[1]) is str:
        return [structure[1]]
    return [text for part in structure if type(part) is tuple for text in floats_in(part)]


def without_floats(structure: Structure) -> Structure:
    if structure[:1] == ("float",) and type(structure[1]) is str:
        return ("float",)
    return tuple([without_floats(part) if type(part) is tuple else part for part in structure])


def has_numbers(structure: Structure) -> bool:
    if structure[:1] == ("float",) or structure[:2] in (
        ("constant", int),
        ("constant", bool),
        ("constant", torch.Size),
    ):
        return True
    return any(type(part) is tuple and has_numbers(part) for part in structure)


def is_record(value: Any) -> bool:
    """Whether this is an instance of a user-defined class that keeps its state in attributes."""
    library = str(type(value).__module__).partition(".")[0]
    is_foreign = library in sys.stdlib_module_names or library in ("torch", "numpy", "compiler")
    return type(value) is types.SimpleNamespace or (not is_foreign and hasattr(value, "__dict__"))


class _Splitter:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.containers: dict[int, tuple[int, Any]] = {}
        self._positions: dict[int, int] = {}

    def visit(self, value: Any, depth: int) -> Structure:
        kind = type(value)
        if kind in _CONSTANTS:
            return ("constant", kind, value)
        if isinstance(value, Tensor):
            position = self._positions.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
            return ("tensor", position)
        if kind is float:
            return ("float", value.hex())  # NaN does not equal itself, and -0.0 equals 0.0.
        if isinstance(value, numpy.generic):
            return ("constant", kind, value)
        if isinstance(value, torch.Generator):  # A draw from one is left to Python, so no graph depends on which.
            return ("opaque", kind, value.device)
        if isinstance(value, _BY_IDENTITY):
            return ("shared", _Same(value))
        if id(value) in self.containers:
            return ("again", self.containers[id(value)][0])
        if depth < _MAX_DEPTH:
            if isinstance(value, tuple):
                return ("tuple", kind, tuple([self.visit(item, depth + 1) for item in value]))
            attributes = None if kind is dict or kind is list else attributes_of(value)
            if isinstance(value, dict | list) or attributes is not None:
                self.containers[id(value)] = (len(self.containers), value)
                items = value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else {}
                return ("object", kind, self._items(items, depth), self._items(attributes or {}, depth))
        return ("opaque", kind, tuple(value.shape) if isinstance(value, numpy.ndarray) else None)

    def _items(self, mapping: dict[Any, Any], depth: int) -> tuple[Any, ...]:
        # Constants are spared a call: a decoding step's cache has hundreds.
        return tuple(
            [
                (name, ("constant", kind, item) if (kind := type(item)) in _CONSTANTS else self.visit(item, depth + 1))
                for name, item in mapping.items()
            ]
        )


class _Same:
    """Compares by identity, whatever the value's own idea of equality."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def attributes_of(value: Any) -> dict[str, Any] | None:
    if is_record(value):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


class NotRebuildableError(Exception):
    def __init__(self, kind: type) -> None:
        super().__init__(f"an object of type {kind.__name__}")


_Part = Callable[[Sequence[Tensor], list[Any]], Any]
"""Builds one value from the tensors and the containers made so far."""


def builder(structure: Structure) -> Callable[[Sequence[Tensor]], Any]:
    """The inverse of `flatten`, prepared once so that each use is quick."""
    if structure[0] == "tensor":
        return operator.itemgetter(0)
    part = _part(structure)
    return lambda tensors: part(tensors, [])


def _part(structure: Structure) -> _Part:
    match structure:
        case ("tensor", position):
            return lambda tensors, made: tensors[position]
        case ("again", position):
            return lambda tensors, made: made[position]
        case ("constant", _, value):
            return lambda tensors, made: value
        case ("float", text):
            return _part(("constant", float, float.fromhex(text)))
        case ("shared", same) if not isinstance(same.value, nn.Module):
            return lambda tensors, made: same.value
        case ("tuple", kind, items) if kind is tuple or hasattr(kind, "_make") or hasattr(kind, "n_sequence_fields"):
            make: Any = getattr(kind, "_make", kind)
            parts = [_part(item) for item in items]
            return lambda tensors, made: make([part(tensors, made) for part in parts])
        case ("object", kind, items, attributes):
            return _object_part(kind, items, attributes)
    raise NotRebuildableError(type(structure[1].value) if structure[0] == "shared" else structure[1])


def _object_part(kind: Any, items: Structure, attributes: Structure) -> _Part:
    base: Any = next(base for base in kind.__mro__ if base.__module__ in ("builtins", "collections", "types"))
    has_hidden_state = any(vars(cls).get("__slots__") for cls in kind.__mro__) and not dataclasses.is_dataclass(kind)
    if base not in (object, list, dict, OrderedDict, types.SimpleNamespace) or has_hidden_state:
        raise NotRebuildableError(kind)
    put: Any = list.insert if base is list else OrderedDict.__setitem__ if base is OrderedDict else dict.__setitem__
    item_parts = [(name, _part(item)) for name, item in items]
    attribute_parts = [(name, _part(item)) for name, item in attributes]

    def build(tensors: Sequence[Tensor], made: list[Any]) -> Any:
        # No `__init__`: the model has run it already, and it need not be safe to run twice.
        made.append(result := base.__new__(kind))
        for name, part in item_parts:
            put(result, name, part(tensors, made))
        for name, part in attribute_parts:
            object.__setattr__(result, name, part(tensors, made))
        return result

    return build
