"""Replacing a user's file, so that what was there stays until the new one is whole."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

# Windows cannot replace a file while anyone reads it, as a virus scanner may for a moment.
_READER_WAIT_S = 2.0 if sys.platform == "win32" else 0.0


def replace_atomically(path: Path, data: bytes, *, locked: bool = False) -> None:
    with replacing(path, locked=locked) as draft:
        draft.write_bytes(data)


@contextlib.contextmanager
def replacing(path: Path, *, locked: bool = False) -> Iterator[Path]:
    """A draft to write and close, which then takes the place of `path`. Raises OSError.

    Writes through a symlink, and keeps the file's permissions, and its owner where allowed. A caller that has `locked`
    out all other writers gets a draft with a fixed name, so that its next save clears what a killed one left.
    """
    path = Path(os.path.realpath(path))
    old = path.stat() if path.exists() else None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EINVAL, "It is not a regular file")
    if old and not (old.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise OSError(errno.EACCES, "The file is read-only")
    draft = path.with_name(f".{path.name if locked else uuid.uuid4().hex}.tmp")
    draft.unlink(missing_ok=True)
    try:
        draft.touch(0o600 if old else 0o666, exist_ok=False)
        access = old or draft.stat()  # Noted now: a writer may put a file of its own in the draft's place.
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        _copy_access(access, draft)
        _move(draft, path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _copy_access(source: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        for owner, group in ((-1, source.st_gid), (source.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(path, owner, group)
    with contextlib.suppress(OSError):  # Some mounts have no permissions to set.
        os.chmod(path, stat.S_IMODE(source.st_mode))


def _move(draft: Path, path: Path) -> None:
    deadline = time.monotonic() + _READER_WAIT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(0.02)
    os.replace(draft, path)
