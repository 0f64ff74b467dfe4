"""A lock on a file that other processes change too, which leaves nothing behind in its folder."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

LOCK_TIMEOUT_S = 120.0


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
