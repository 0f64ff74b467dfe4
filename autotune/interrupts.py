"""Makes an interrupt, such as a notebook's Stop button, safe at any moment and one line long."""

from __future__ import annotations

import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_RETRY_SECONDS = 0.05
_DOUBLE_CLICK_SECONDS = 0.5


def shorten(interrupt: KeyboardInterrupt, message: str) -> None:
    """Have IPython show `message` in place of a traceback, unless one is set already. Run All still halts."""
    vars(interrupt).setdefault("_render_traceback_", [f"KeyboardInterrupt: {message}"].copy)


class _Handler:
    """SIGINT handler that waits for imports, since a half-imported torch is unusable. A second SIGINT does not."""

    def __init__(self) -> None:
        self._retry: threading.Timer | None = None
        self._outer_imports = _imports(sys._getframe())
        self._thread = threading.get_ident()
        self._asked = -_DOUBLE_CLICK_SECONDS
        self._is_retry = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_retry, self._is_retry = self._is_retry, False
        if not is_retry:
            if time.monotonic() - self._asked < _DOUBLE_CLICK_SECONDS:
                return  # It would cut short the check of the best plan so far.
            self._asked = time.monotonic()
        insists = self.cancel() and not is_retry
        if insists or _imports(frame) <= self._outer_imports:
            raise KeyboardInterrupt
        self._retry = threading.Timer(_RETRY_SECONDS, self._signal_again)
        self._retry.start()

    def cancel(self) -> bool:
        """Cancel a deferred interrupt, and return whether there was one."""
        retry, self._retry = self._retry, None
        if retry:
            retry.cancel()
        return retry is not None

    def _signal_again(self) -> None:
        self._is_retry = True
        if hasattr(signal, "pthread_kill"):  # It also ends a sleep.
            signal.pthread_kill(self._thread, signal.SIGINT)
        else:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def interruptible() -> Iterator[None]:
    """Context manager that installs `_Handler`, unless the user has a SIGINT handler of their own."""
    is_main = threading.current_thread() is threading.main_thread()
    handler = _Handler() if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler else None
    try:
        if handler:
            signal.signal(signal.SIGINT, handler)
        try:
            yield
        finally:
            if handler:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                if handler.cancel():
                    raise KeyboardInterrupt
    except KeyboardInterrupt as interrupt:
        shorten(interrupt, "Stopped before there was a compiled model. Your own is unchanged.")
        traceback.clear_frames(interrupt.__traceback__)  # A notebook keeps the last traceback, and its tensors.
        raise


def _imports(frame: FrameType | None) -> int:
    frames = traceback.walk_stack(frame) if frame else ()
    return sum(each.f_code.co_filename == "<frozen importlib._bootstrap>" for each, _ in frames)
