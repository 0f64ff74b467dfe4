"""The modules that an object or a namespace holds, under the names by which its user would reach them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from compiler.support.structure import is_record

_DEPTH = 3
_MOST_ITEMS = 1000  # A longer container is a data set or a vocabulary.


def holds_modules(value: Any) -> bool:
    return is_record(value) and not isinstance(value, type) and any(held_modules(vars(value)))


def held_modules(names: Mapping[str, Any]) -> Iterator[tuple[str, nn.Module]]:
    """The nearest first. Their children are left out."""
    level, seen = [pair for pair in list(names.items()) if isinstance(pair[0], str)], set[int]()
    level.sort(key=lambda pair: pair[0].startswith("_"))
    for _ in range(_DEPTH):
        level = [(name, value) for name, value in level if id(value) not in seen]
        seen.update(id(value) for _, value in level)
        yield from ((name, value) for name, value in level if issubclass(type(value), nn.Module))
        level = [(name + step, part) for name, value in level for step, part in _parts(value)]


def name_of(module: nn.Module, names: Mapping[str, Any]) -> str:
    """Its class's, if `names` do not lead to it."""
    held = list(held_modules(names))
    own = (name for name, each in held if vars(each) is vars(module))  # A compiled module shares those.
    within = (
        f"{name}.{path}" for name, root in held for path, each in root.named_modules() if vars(each) is vars(module)
    )
    return next(own, None) or next(within, type(module).__name__)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if type(value) in (list, tuple, dict):
        pairs = value.items() if type(value) is dict else enumerate(value)
        is_short = len(value) <= _MOST_ITEMS
        return [(f"[{key!r}]", part) for key, part in pairs if type(key) in (int, str)] if is_short else []
    is_entered = not issubclass(type(value), nn.Module | type) and is_record(value)
    return [(f".{name}", part) for name, part in vars(value).items()] if is_entered else []
