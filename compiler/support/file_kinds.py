"""Tells what kind of file is at a path, so that a save does not destroy one of another kind."""

import errno
import re
from pathlib import Path
from typing import NamedTuple

_HEAD_BYTES = 1 << 16


class FileKind(NamedTuple):
    name: str
    head: bytes
    """A pattern for its first bytes."""
    suffixes: tuple[str, ...] = ()
    """A file with one of these suffixes and unrecognised contents counts as a damaged file of this kind."""


MODEL = FileKind("a saved nbtune model", rb'.{5}\0{3}\{.*"nbtune_', (".nbt",))
PAGE = FileKind("an HTML page", rb"(?i)\s*<(!doctype html|html)", (".html", ".htm"))
TRACE = FileKind("a trace", rb'\s*\{.*"traceEvents"\s*:', (".json",))
CONFIG = FileKind("a tuned config", rb'.*"nbtune_config"\s*:')
LFS_POINTER = FileKind("a Git LFS pointer", rb"version https://git-lfs")

_KINDS = (
    *(MODEL, PAGE, TRACE, CONFIG, LFS_POINTER),
    FileKind("a safetensors file", rb".{5}\0{3}\{"),
    FileKind("a JSON file", rb"\s*[\[{]"),
    FileKind("a checkpoint or an archive", rb"PK\x03\x04|\x80[\x02-\x05]|\x1f\x8b|\x93NUMPY|GGUF"),
)


def kind_of_file(path: Path) -> FileKind | None:
    """Identifies a file by its first bytes. Raises OSError."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head.startswith(b"\0\0\0{", 5):  # Not safetensors. An editor may have saved it as UTF-16, or with a BOM.
        head = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")
    return next((kind for kind in _KINDS if re.match(kind.head, head, re.DOTALL)), None)


def refuse_other_kind(path: Path, kind: FileKind) -> None:
    """Raises OSError unless a file of this kind may replace what is at `path`."""
    if not path.exists() or not path.stat().st_size:
        return
    found, has_suffix = kind_of_file(path), path.suffix.lower() in kind.suffixes
    # A config may be behind the pointer, and has a trace's suffix.
    is_unfetched = found is LFS_POINTER and kind is not TRACE
    if found is not kind and not (has_suffix and (found is None or is_unfetched)):
        raise OSError(errno.EEXIST, f"It is {found.name if found else 'another kind of file'}, not {kind.name}")
