"""Salted digests, by which a call's Python values are matched with the example's without the file holding them."""

from __future__ import annotations

import hashlib
import secrets
from typing import Any

import numpy

_SETTING_LENGTH = 4  # A number of so few characters, or a list of so few numbers, is a setting and not data.
KINDS = ("text", "bytes", "number", "numbers")


def private_kind(value: Any) -> str | None:
    """Which of `KINDS` a value is, if it is one that may be someone's data."""
    value = _plain(value)
    if type(value) in (str, bytes):
        return "text" if type(value) is str else "bytes"
    if type(value) in (int, float):
        return "number" if len(repr(value)) > _SETTING_LENGTH else None
    is_long = type(value) in (list, tuple) and len(value) > _SETTING_LENGTH
    return "numbers" if is_long and all(type(_plain(item)) in (bool, int, float) for item in value) else None


def digest_of(value: Any) -> list[Any]:
    salt = secrets.token_hex(16)
    return ["digest", private_kind(value), salt, _hash(salt, value)]


def matches(digest: list[Any], value: Any) -> bool:
    _, kind, salt, expected = digest
    return private_kind(value) == kind and _hash(salt, value) == expected


def _hash(salt: str, value: Any) -> str:
    plain = list(map(_plain, value)) if isinstance(value, list | tuple) else _plain(value)
    data = plain if type(plain) is bytes else str(plain).encode(errors="surrogatepass")
    return hashlib.sha256(salt.encode() + data).hexdigest()


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, numpy.generic) else value
