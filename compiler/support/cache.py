"""A size-limited LRU cache on disk. A disk error or a corrupt entry counts as a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import uuid
import zlib
from pathlib import Path

from compiler.support.errors import UsageError
from compiler.support.paths import cache_dir, make_cache_dir, make_private

_DEFAULT_MB = 1024
_SLACK = 0.1  # The share of the limit that a trim frees, and that a process writes before its next one.
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32})?")  # An entry, or the draft of one.
_CHECKSUM_BYTES = 32

_room: dict[Path, float] = {}  # For each folder, the bytes that this process may still write before it trims.


def limit_bytes() -> int:
    text = os.environ.get("NBTUNE_CACHE_MB") or str(_DEFAULT_MB)
    if not text.strip().isdecimal():
        raise UsageError(f"NBTUNE_CACHE_MB is {text!r}. Set it to a whole number of megabytes, or unset it.")
    return int(text) << 20


def get(key: str) -> bytes | None:
    path = _path(key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, packed = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, packed):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Marks it as recently used.
    return zlib.decompress(packed)


def put(key: str, value: bytes) -> None:
    path, packed, limit = _path(key), zlib.compress(value, 1), limit_bytes()
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        make_cache_dir()
        path.parent.mkdir(0o700, exist_ok=True)
        draft.touch(0o600, exist_ok=False)
        draft.write_bytes(_checksum(path, packed) + packed)
        draft.replace(path)
        _room[path.parent] = _room.get(path.parent, 0) - _CHECKSUM_BYTES - len(packed)
        if _room[path.parent] < 0:
            _room[path.parent] = _SLACK * limit
            _trim(path.parent, (1 - _SLACK) * limit)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def _path(key: str) -> Path:
    make_private(folder := cache_dir() / "built")  # For where the cache folder itself is shared.
    return folder / hashlib.sha256(key.encode()).hexdigest()


def _checksum(path: Path, packed: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + packed).digest()


def _trim(folder: Path, most_bytes: float) -> None:
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            if _OWN_FILE.fullmatch(entry.name):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    kept = 0
    for _, size, path in sorted(files, reverse=True):
        if (kept := kept + size) > most_bytes:
            with contextlib.suppress(OSError):
                os.unlink(path)
