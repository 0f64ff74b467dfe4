"""One model is traced at a time, since torch's tracers patch its modules and dispatch tables while they run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

compile_lock = threading.RLock()
"""Never wait for this lock while Dynamo holds its own."""


@contextmanager
def compile_lock_if_free() -> Iterator[bool]:
    """Takes the lock without blocking, and yields whether it did. A user's call runs eagerly rather than wait."""
    is_held = compile_lock.acquire(blocking=False)
    try:
        yield is_held
    finally:
        if is_held:
            compile_lock.release()
