"""One model is traced or checked at a time, since both change the whole process while they last.

They replace `nn.Module.__call__` and entries of torch's dispatch tables, rewind the generators and silence logging.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

compile_lock = threading.RLock()
"""Take it after a controller's own lock, and never wait for it while Dynamo holds its own."""


@contextmanager
def compile_lock_if_free() -> Iterator[bool]:
    """For a user's call, which must not wait: the holder runs a `forward`, and that may be waiting for this thread."""
    is_held = compile_lock.acquire(blocking=False)
    try:
        yield is_held
    finally:
        if is_held:
            compile_lock.release()
