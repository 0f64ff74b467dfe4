"""Atomic file replacement: the old file stays until the new one is complete."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from compiler.support.errors import UsageError
from compiler.support.file_kinds import FileKind, refuse_other_kind

# Windows cannot replace a file while anyone reads it, as a virus scanner may for a moment.
_READER_WAIT_S = 2.0 if sys.platform == "win32" else 0.0
_DRAFT_FOLDER = ".nbtune-draft-"
_STARTING_S = 60  # A folder this new with no draft in it may be that of a writer which has yet to lock it.


def as_path(path: object, example: str) -> Path:
    """A file's path as a user gave it."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"The path is of type {type(path).__name__}. Give the name of a file, such as {example!r}.")
    return Path(os.path.expanduser(os.fsdecode(path)))


def replace_atomically(
    path: Path, data: bytes, kind: FileKind | None = None, *, locked: bool = False, mode: int = 0o666
) -> None:
    with replacing(path, kind, locked=locked, mode=mode) as draft:
        draft.write_bytes(data)


@contextlib.contextmanager
def replacing(path: Path, kind: FileKind | None = None, *, locked: bool = False, mode: int = 0o666) -> Iterator[Path]:
    """A draft to write and close, which then takes the place of `path`. Raises OSError.

    Writes through a symlink, and keeps the file's permissions, and its owner where allowed. A new file gets `mode`,
    less the umask. With a `kind`, a file of another kind is not replaced. Drafts that killed writers left are removed.
    A caller that has `locked` out all other writers needs no lock on its draft.
    """
    path = Path(os.path.realpath(path))
    old = path.stat() if path.exists() else None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EINVAL, "It is not a regular file")
    if old and not (old.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise OSError(errno.EACCES, "The file is read-only")
    with _fixed_draft(path) if locked else _own_draft(path.parent) as draft:
        draft.touch(0o600 if old else mode, exist_ok=False)
        access = old or draft.stat()  # Noted now: a writer may put a file of its own in the draft's place.
        yield draft
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        _copy_access(access, draft)
        if kind:  # Last, since a long write leaves time for another file to appear.
            refuse_other_kind(path, kind)
        _move(draft, path)


@contextlib.contextmanager
def _fixed_draft(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.tmp")
    draft.unlink(missing_ok=True)
    try:
        yield draft
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def _own_draft(parent: Path) -> Iterator[Path]:
    """A draft in its own folder, since safetensors writes a temporary file beside it. A lock marks it as in use."""
    from filelock import FileLock  # It imports asyncio, which reading a config can do without.

    for left in parent.glob(f"{_DRAFT_FOLDER}*"):
        with contextlib.suppress(OSError, NotImplementedError):
            if not left.is_symlink() and (
                (left / "draft").exists() or left.stat().st_mtime < time.time() - _STARTING_S
            ):
                FileLock(left / "lock").acquire(timeout=0).lock.release()
                shutil.rmtree(left)
    folder = Path(tempfile.mkdtemp(prefix=_DRAFT_FOLDER, dir=parent))
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        with contextlib.suppress(OSError, NotImplementedError):  # Some cluster file systems have no locks.
            stack.enter_context(FileLock(folder / "lock", timeout=0))
        yield folder / "draft"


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
