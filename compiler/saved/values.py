"""Nested arguments and results as JSON. Each value is a list: its kind, then what that kind needs.

No class is stored, since the process that loads a model need not have it. Stand-ins keep its ways of access.
"""

from __future__ import annotations

import enum
import operator
import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from compiler.ir.serialization import dtype_name, named_constant
from compiler.saved.digests import KINDS, digest_of, private_kind
from compiler.saved.errors import InvalidError, quoted, require
from compiler.support.structure import attributes_of

Description = list[Any]
Found = Mapping[int | str, Any]
"""A call's tensors by their positions, and the values that it matched by their digests."""
Build = Callable[[Found], Any]
Hide = Callable[[Any, bool], Description | None]
"""Given a value that may be private, and whether it is a key: what stands for it, or None to store it."""

_MAX_DEPTH = 24
_NAME = re.compile(r"[\w.-]{0,64}")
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


def describe(value: Any, positions: Mapping[int, int], unread: Collection[str | bytes] = ()) -> Description:
    """An argument, without its data. `positions` numbers the tensors by their ids.

    `unread` has the texts and bytes that the model is known never to read, in any of the places where they occur. A
    call may pass anything there. Other private values, and keys that are not plain names, become digests.
    """

    def hide(item: Any, is_key: bool) -> Description | None:
        if is_key:
            return None if isinstance(item, str) and _NAME.fullmatch(item) else digest_of(item)
        return ["unread", None] if isinstance(item, str | bytes) and item in unread else digest_of(item)

    return describe_with(value, positions, hide)


def describe_with(value: Any, positions: Mapping[int, int], hide: Hide, depth: int = 0) -> Description:
    def inner(item: Any) -> Description:
        return describe_with(item, positions, hide, depth + 1)

    def named(pairs: Iterable[tuple[str, Any]]) -> list[Any]:
        return [[name, inner(item)] for name, item in pairs]

    def leaf(item: Any, is_key: bool) -> Description | None:
        return (hide(item, is_key) if private_kind(item) else None) or describe_constant(item)

    require(depth < _MAX_DEPTH, "it takes or returns an object that is nested too deeply, or holds itself")
    if isinstance(value, Tensor):
        return ["tensor", positions[id(value)]]
    if constant := leaf(value, False):
        return constant
    if isinstance(value, tuple) and (fields := getattr(value, "__match_args__", None)):
        return ["named_tuple", named(zip(fields, value, strict=True))]
    if isinstance(value, tuple | list):
        return ["tuple" if isinstance(value, tuple) else "list", list(map(inner, value))]
    attributes = None if isinstance(value, nn.Module) else attributes_of(value)
    if isinstance(value, dict):
        keys = [leaf(key, True) for key in value]
        if attributes and keys == [["str", key] for key in value]:
            return ["output", named(value.items()), named(attributes.items())]
        if all(keys):
            return ["dict", [[key, inner(item)] for key, item in zip(keys, value.values(), strict=True)]]
        raise InvalidError("it takes or returns a dict whose keys are not plain values")
    if attributes is None:
        raise InvalidError(f"it takes or returns an object of type {type(value).__name__}")
    return ["object", named(attributes.items())]


def leaves_of(value: Any) -> list[Any]:
    """The values and keys within it that may be private."""
    found: list[Any] = []

    def note(item: Any, is_key: bool) -> Description:
        found.append(item)
        return ["str", item]

    describe_with(value, defaultdict(int), note)
    return found


def digests_in(description: Any) -> Iterator[Description]:
    match description:
        case ["digest", str(), str(), str()]:
            yield description
        case list():
            for part in description:
                yield from digests_in(part)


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
    """A function that rebuilds the described value from `count` tensors. Raises if the description is invalid."""

    def named(pairs: list[Any]) -> Callable[[Found], dict[str, Any]]:
        require(all(type(name) is str for name, _ in pairs), "a field has no name")
        parts = {name: builder(item, count) for name, item in pairs}
        return lambda found: {name: part(found) for name, part in parts.items()}

    match description:
        case ["tensor", int(position)] if 0 <= position < count:
            return operator.itemgetter(position)
        case ["digest", str(kind), str(), str(digest)] if kind in KINDS:
            return operator.itemgetter(digest)
        case ["unread", None]:
            return lambda found: None
        case ["tuple" | "list" as kind, list(items)]:
            make, parts = tuple if kind == "tuple" else list, [builder(item, count) for item in items]
            return lambda found: make([part(found) for part in parts])
        case ["dict", list(pairs)]:
            entries = [(builder(key, 0), builder(item, count)) for key, item in pairs]
            return lambda found: {key(found): part(found) for key, part in entries}
        case ["named_tuple", list(pairs)]:
            fields = named(pairs)
            return lambda found: _named_tuple(fields(found))
        case ["object", list(pairs)]:
            attributes = named(pairs)
            return lambda found: SimpleNamespace(**attributes(found))
        case ["output", list(pairs), list(others)]:
            keyed, attributes = named(pairs), named(others)
            return lambda found: _output(keyed(found), attributes(found))
    value = constant(description)
    return lambda found: value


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
    """The description with every device replaced by `device`."""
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
