"""Nested arguments and results as JSON. Each value is a list: its kind, then what that kind needs.

No class is stored, since the process that loads a model need not have it. Stand-ins keep its ways of access.
"""

from __future__ import annotations

import enum
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from compiler.capture.structure import attributes_of
from compiler.saved.errors import InvalidError, quoted, require
from compiler.serialization import dtype_name, named_constant

Description = list[Any]
Build = Callable[[Sequence[Tensor]], Any]

_MAX_DEPTH = 24
_PLAIN = {"none": type(None), "bool": bool, "int": int, "str": str}
_KIND_OF = {plain: kind for kind, plain in _PLAIN.items()}


class NamedTuple(tuple[Any, ...]):
    """Stands in for a named tuple."""

    _fields: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"This result has no field {name!r}. It has: {', '.join(self._fields)}.")
        return self[self._fields.index(name)]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


class Output(OrderedDict[Any, Any]):
    """Stands in for an output of transformers or diffusers: a dict that also answers to attributes and positions."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def describe(value: Any, positions: Mapping[int, int], depth: int = 0) -> Description:
    """`positions` numbers the tensors by their ids."""

    def inner(item: Any) -> Description:
        return describe(item, positions, depth + 1)

    def named(pairs: Iterable[tuple[str, Any]]) -> list[Any]:
        return [[name, inner(item)] for name, item in pairs]

    require(depth < _MAX_DEPTH, "it takes or returns an object that is nested too deeply, or holds itself")
    if isinstance(value, Tensor):
        return ["tensor", positions[id(value)]]
    if constant := describe_constant(value):
        return constant
    if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", None)):
        return ["named_tuple", named(zip(fields, value, strict=True))]
    if isinstance(value, tuple | list):
        return ["tuple" if isinstance(value, tuple) else "list", list(map(inner, value))]
    attributes = None if isinstance(value, nn.Module) else attributes_of(value)
    if isinstance(value, dict):
        if attributes and all(type(key) is str for key in value):
            return ["output", named(value.items()), named(attributes.items())]
        if all(keys := list(map(describe_constant, value))):
            return ["dict", [[key, inner(item)] for key, item in zip(keys, value.values(), strict=True)]]
        raise InvalidError("it takes or returns a dict whose keys are not plain values")
    if attributes is None:
        raise InvalidError(f"it takes or returns an object of type {type(value).__name__}")
    return ["object", named(attributes.items())]


def describe_constant(value: Any) -> Description | None:
    value = value.item() if isinstance(value, numpy.generic) else value
    if kind := _KIND_OF.get(type(value)):
        return [kind, value]
    if type(value) is float:
        return ["float", repr(value)]
    if isinstance(value, torch.Size):
        return ["size", list(value)]
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return ["torch", dtype_name(value)]
    if isinstance(value, torch.device):
        return ["device", value.type]
    if isinstance(value, enum.Enum):
        return ["str", f"{type(value).__name__}.{value.name}"]
    return ["str", value.__name__] if isinstance(value, type | BuiltinFunctionType) else None


def builder(description: Description, count: int) -> Build:
    """What makes the value from `count` tensors. Making it checks the description."""

    def named(pairs: list[Any]) -> Callable[[Sequence[Tensor]], dict[str, Any]]:
        require(all(type(name) is str for name, _ in pairs), "a field has no name")
        parts = {name: builder(item, count) for name, item in pairs}
        return lambda tensors: {name: part(tensors) for name, part in parts.items()}

    match description:
        case ["tensor", int(position)] if 0 <= position < count:
            return operator.itemgetter(position)
        case ["tuple" | "list" as kind, list(items)]:
            make, parts = tuple if kind == "tuple" else list, [builder(item, count) for item in items]
            return lambda tensors: make([part(tensors) for part in parts])
        case ["dict", list(pairs)]:
            entries = [(constant(key), builder(item, count)) for key, item in pairs]
            return lambda tensors: {key: part(tensors) for key, part in entries}
        case ["named_tuple", list(pairs)]:
            fields = named(pairs)
            return lambda tensors: _named_tuple(fields(tensors))
        case ["object", list(pairs)]:
            attributes = named(pairs)
            return lambda tensors: SimpleNamespace(**attributes(tensors))
        case ["output", list(pairs), list(others)]:
            keyed, attributes = named(pairs), named(others)
            return lambda tensors: _output(keyed(tensors), attributes(tensors))
    value = constant(description)
    return lambda tensors: value


def constant(description: Description) -> Any:
    match description:
        case [str(kind), value] if type(value) is _PLAIN.get(kind):
            return value
        case ["float", str(text)]:
            return float(text)
        case ["size", list(sizes)]:
            return torch.Size(sizes)
        case ["torch", str(name)]:
            return named_constant(name)
        case ["device", str(name)]:
            return torch.device(name)
    raise InvalidError(f"{quoted(description)} describes no value")


def moved(description: Any, device: str) -> Any:
    """With this in the place of each device that it names."""
    match description:
        case ["device", str()]:
            return ["device", device]
        case list():
            return [moved(part, device) for part in description]
    return description


def _named_tuple(fields: dict[str, Any]) -> NamedTuple:
    result = NamedTuple(fields.values())
    result._fields = tuple(fields)
    return result


def _output(items: dict[str, Any], attributes: dict[str, Any]) -> Output:
    result = Output(items)
    vars(result).update(attributes)
    return result
