"""Lets work in the background pause for the user's calls, which would otherwise wait for the GIL after every op."""

import threading
from collections.abc import Callable


class _State(threading.local):
    pause: Callable[[], None] | None = None


_state = _State()


def pace_this_thread(pause: Callable[[], None]) -> None:
    _state.pause = pause


def in_background() -> bool:
    return _state.pause is not None


def give_way() -> None:
    """Call this often in long loops, and never while holding a lock that a call needs."""
    if pause := _state.pause:
        pause()
