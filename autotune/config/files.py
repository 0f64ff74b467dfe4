"""Change a file that other processes change too, leaving nothing else in its folder."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path

LOCK_TIMEOUT_S = 120.0


def replace_atomically(path: Path, data: bytes) -> None:
    """Call it under `locked`, with symlinks resolved. Keeps the file's permissions, and its owner where allowed."""
    old = path.stat() if path.exists() else None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    if old and not (old.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise OSError(errno.EACCES, "The file is read-only")
    # One fixed name, so that the next save clears what a killed one left.
    draft = path.with_name(f".{path.name}.tmp")
    draft.unlink(missing_ok=True)
    try:
        with open(draft, "xb") as file:
            if old:
                _copy_access(old, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, path: Path) -> None:
    if sys.platform != "win32":
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(path, owner, group)
    with contextlib.suppress(OSError):  # Some mounts have no permissions to set.
        os.chmod(path, stat.S_IMODE(old.st_mode))


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """The lock lies beside the file, where every user and machine that shares the file sees it."""
    lock_path = path.with_name(f".{path.name}.lock")
    if sys.platform == "win32":
        import filelock

        with filelock.FileLock(lock_path, timeout=LOCK_TIMEOUT_S):
            yield
    else:
        # Not filelock here: whether it leaves its file behind depends on its version,
        # and deleting that file from outside would let two processes in.
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while time.monotonic() < deadline:
            descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                with contextlib.suppress(OSError):
                    os.fchmod(descriptor, 0o666)  # A colleague must be able to wait on it, whatever our umask.
                if _try_lock(descriptor, lock_path):
                    try:
                        yield
                    finally:
                        with contextlib.suppress(OSError):
                            lock_path.unlink()
                    return
            finally:
                os.close(descriptor)
            time.sleep(0.01)
        raise OSError(errno.ETIMEDOUT, f"Another process has held {lock_path.name} for {LOCK_TIMEOUT_S:g} s")


def _try_lock(descriptor: int, lock_path: Path) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have deleted the file that we opened.
        return os.path.samestat(os.fstat(descriptor), lock_path.stat())
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError as error:
        # Some cluster file systems have no locks. An atomic save without one beats losing the results.
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            return True
        raise
