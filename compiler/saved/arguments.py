"""Takes the tensors out of a call's arguments, and says how the call differs if it is not the one that was saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import le
from typing import Any

import torch
from torch import Tensor

from compiler.ir.graph import TensorType
from compiler.ir.serialization import dtype_name
from compiler.saved.digests import matches
from compiler.saved.errors import quoted
from compiler.saved.values import Description, constant, describe_constant
from compiler.support.errors import UsageError
from compiler.support.tensors import is_plain_tensor

_CURE = "Pass what it was saved for, or compile and save the model for this call."
_MISSING = object()


def by_name(positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """`positional` names the parameters that can be given by position. Any further ones are named by their places."""
    named = dict(zip(positional, args, strict=False))
    named |= {f"args[{place}]": args[place] for place in range(len(named), len(args))}
    if twice := named.keys() & kwargs.keys():
        raise UsageError(f"The argument {min(twice)} is given twice. Give it by position or by name.")
    named.update(kwargs)
    return named


def tensor_names(arguments: Mapping[str, Description]) -> list[str]:
    """For each of a call's tensors, how to get it from the arguments."""
    names: dict[int, str] = {}

    def visit(description: Description, name: str) -> None:
        parts = []
        match description:
            case ["tensor", position]:
                names.setdefault(position, name)
            case ["tuple" | "list", items]:
                parts = [(item, f"{name}[{place}]") for place, item in enumerate(items)]
            case ["dict", pairs]:
                parts = [
                    (item, f"{name}[{'...' if key[0] == 'digest' else quoted(constant(key))}]") for key, item in pairs
                ]
            case ["named_tuple" | "object" | "output", *groups]:
                parts = [(item, f"{name}.{key}") for group in groups for key, item in group]
        for part in parts:
            visit(*part)

    for name, description in arguments.items():
        visit(description, name)
    return [names[position] for position in sorted(names)]


class Signature:
    def __init__(
        self,
        positional: Sequence[str],
        arguments: Mapping[str, Description],
        types: Sequence[TensorType],
        device: torch.device,
        least: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """With `least`, each tensor may have any sizes from those up to its type's."""
        self._positional, self._arguments, self._types = positional, arguments, types
        self._least = least or [each.shape for each in types]
        self._devices = [device if each.device == device.type else torch.device(each.device) for each in types]

    def match(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Tensor], dict[int | str, Any]]:
        """The call's tensors, and its private values keyed by their digests, since the result may echo them."""
        given = by_name(self._positional, args, kwargs)
        if given.keys() != self._arguments.keys():
            raise UsageError(f"This model takes {self}, but was given ({', '.join(given)}).\n{_CURE}")
        found: dict[int | str, Any] = {}
        for name, description in self._arguments.items():
            self._gather(description, given[name], name, found)
        return [found.pop(position) for position in range(len(self._types))], found

    def __str__(self) -> str:
        return f"({', '.join(f'{name}: {self._shown(each)}' for name, each in self._arguments.items())})"

    def _gather(self, description: Description, value: Any, name: str, found: dict[int | str, Any]) -> None:
        kind, content = description[0], description[1]
        parts: list[tuple[Description, Any, str]] | None = None
        if kind == "tensor":
            return self._take(content, value, name, found)
        if kind in ("tuple", "list", "named_tuple"):
            items = [item for _, item in content] if kind == "named_tuple" else content
            if isinstance(value, tuple | list) and len(value) == len(items):
                parts = [(item, value[place], f"{name}[{place}]") for place, item in enumerate(items)]
        elif kind == "dict":
            # A model may go through a dict in order.
            if isinstance(value, Mapping) and len(value) == len(content):
                pairs = list(zip(content, value, strict=True))
                if all(_is_same(saved, key, found) for (saved, _), key in pairs):
                    parts = [(item, value[key], f"{name}[{key!r}]") for (_, item), key in pairs]
        elif kind in ("object", "output"):
            fields = [field for group in description[1:] for field in group]
            parts = [(item, _field(value, key, item), f"{name}.{key}") for key, item in fields]
        elif kind == "unread" or _is_same(description, value, found):
            return None
        if parts is None:
            raise self._mismatch(name, description, value)
        for part in parts:
            self._gather(*part, found)

    def _take(self, position: int, value: Any, name: str, found: dict[int | str, Any]) -> None:
        wanted, device = self._types[position], self._devices[position]
        is_tensor = isinstance(value, Tensor) and is_plain_tensor(value)
        if not (
            is_tensor and (value.shape == wanted.shape or self._fits(position, value)) and value.dtype == wanted.dtype
        ):
            raise self._mismatch(name, ["tensor", position], value)
        if value.device != device:
            raise UsageError(
                f"{name} is on {value.device}, but this model takes it on {device}.\n"
                f"Move it with .to('{device}'), or load the model with device='{value.device}'."
            )
        if found.setdefault(position, value) is not value:
            raise UsageError(
                f"{name} must be the same tensor as an earlier argument, since it was in the example.\n"
                "To pass different ones, compile and save the model with different ones."
            )

    def _fits(self, position: int, tensor: Tensor) -> bool:
        least, most = self._least[position], self._types[position].shape
        return tensor.dim() == len(most) and all(map(le, least, tensor.shape)) and all(map(le, tensor.shape, most))

    def _mismatch(self, name: str, description: Description, value: Any) -> UsageError:
        return UsageError(
            f"{name} is {_seen(value)}, but this model was saved for {self._shown(description)}.\n{_CURE}"
        )

    def _shown(self, description: Description) -> str:
        match description:
            case ["tensor", position]:
                spans = zip(self._least[position], self._types[position].shape, strict=True)
                return _tensor(
                    self._types[position].dtype, [most if low == most else f"{low}..{most}" for low, most in spans]
                )
            case ["tuple" | "list" | "named_tuple", items]:
                return f"a sequence of {len(items)}"
            case ["dict", pairs]:
                return _keys([... if key[0] == "digest" else constant(key) for key, _ in pairs])
            case ["object" | "output", *groups]:
                return f"an object with {quoted(list(dict(field for group in groups for field in group)))}"
            case ["digest", kind, *_]:
                return f"the example's {kind}"
            case ["unread", _]:
                return "anything"
        return quoted(constant(description))


def _is_same(description: Description, value: Any, found: dict[int | str, Any]) -> bool:
    if description[0] != "digest":
        return describe_constant(value) == description
    found[description[-1]] = value
    return matches(description, value)


def _field(value: Any, key: str, description: Description) -> Any:
    """A dict can stand in for an object whose class is not at hand, and may leave out what was None or unread."""
    if isinstance(value, Mapping) and key in value:
        return value[key]
    return getattr(value, key, None if description[0] in ("none", "unread") else _MISSING)


def _seen(value: Any) -> str:
    if isinstance(value, Tensor):
        return _tensor(value.dtype, value.shape) if is_plain_tensor(value) else "not a plain, dense tensor"
    if describe_constant(value) or isinstance(value, bytes):
        return quoted(value)
    if isinstance(value, tuple | list):
        return f"a sequence of {len(value)}"
    if isinstance(value, Mapping):
        return _keys(list(value))
    return "missing" if value is _MISSING else f"of type {type(value).__name__}"


def _tensor(dtype: torch.dtype, shape: Sequence[int | str]) -> str:
    return f"{dtype_name(dtype)}[{', '.join(map(str, shape))}]"


def _keys(keys: list[Any]) -> str:
    return f"a dict with the keys {quoted(keys)}"
