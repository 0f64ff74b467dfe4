"""Removes absolute paths from what is meant to be shared: they name the user and their projects. Imports no torch."""

import copy
import dataclasses
import os
import re
from typing import Any

from compiler.support.source_files import short_name

# A slash that follows a word or a bracket is a division, or part of a URL or a relative path.
_POSIX_ROOT = r"(?:(?<![\w.~)\]}/*<])|(?<=://)|(?<=:///)|(?<= -[IL]))/[\w.][\w@+-]*(?:\.[\w.@+-]*|(?: \w+)*)/+"
_WINDOWS_ROOT = r"(?<!\w)[A-Za-z]:(?:\\+|/(?!/))|(?<![\w\\])\\{2,4}\w[\w.-]+\\+"
# A folder's name may hold spaces and punctuation, so it ends only where prose or another path plainly begins.
_END = r"""\.(?:py|json|html|nbt)\b[\s:,)']|[:;.] |[ :=][(\['`]?(?:/|[A-Za-z]:\\)|'[\s,)\]]"""
_FOLDER = rf"""(?:(?!{_END})[^/\\\n"])+[/\\]+"""
_PATH = re.compile(rf"(?:{_POSIX_ROOT}|{_WINDOWS_ROOT})(?:{_FOLDER})*[\w.@+-]*")


def without_paths(text: str) -> str:
    """Each absolute path becomes its last part, its place in an installed package, or `cell`."""
    return _PATH.sub(lambda found: _short(found[0]), text) if "/" in text or "\\" in text else text


def redacted(value: Any) -> Any:
    """A copy of nested dataclasses, dicts and sequences, with no absolute path in any text."""
    if isinstance(value, str):
        return without_paths(value)
    if isinstance(value, dict):
        return {redacted(key): _field(key, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(redacted, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _field(field.name, getattr(value, field.name)))
    return value


def _field(name: object, value: Any) -> Any:
    """Redacts a field. `file` and `config` hold only a path, so they are shortened whole, without the pattern."""
    is_path = name in ("file", "config") and isinstance(value, str) and os.path.isabs(value)
    return _short(value) if is_path else redacted(value)


def _short(path: str) -> str:
    if path == os.path.expanduser("~"):  # Its last part is the user's name.
        return "~"
    return short_name(re.sub(r"[/\\]+", "/", path).rstrip("/"))
