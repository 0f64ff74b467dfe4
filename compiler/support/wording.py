"""The user's values in a few words, without running any of their code."""

from __future__ import annotations

import enum
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy
import torch

_MAX_LENGTH = 40
_PLAIN = (type(None), bool, float, complex, torch.dtype, torch.device, torch.layout, torch.memory_format)


def brief(value: Any) -> str:
    """Long text is never cut short, since part of a secret would get past redaction."""
    kind = type(value)
    if kind in _PLAIN or (kind is int and value.bit_length() <= 64):
        return repr(value)
    if kind in (str, bytes):
        fits = len(value) <= _MAX_LENGTH
        return repr(value) if fits else f"a {kind.__name__} of length {len(value)}"
    if kind in (tuple, list, torch.Size) and len(value) <= 6 and all(type(each) in (int, float) for each in value):
        return f"{'[' if kind is list else '('}{', '.join(map(brief, value))}{']' if kind is list else ')'}"
    if issubclass(kind, numpy.number | numpy.bool_):
        return str(value)
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{vars(value).get('_name_')}"
    if kind in (FunctionType, BuiltinFunctionType) or issubclass(kind, type):
        return str(value.__name__)
    return f"a {kind.__name__}"


def changed(name: str, old: str, new: str) -> str:
    return f"{name} changed" if old == new else f"{name} changed from {old} to {new}"
