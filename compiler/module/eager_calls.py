"""Keeps a model's eager calls apart from its compilation, which swaps its weights for fakes while it traces."""

from __future__ import annotations

import threading


class EagerCalls:
    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._changed = threading.Condition()

    @property
    def includes_this_thread(self) -> bool:
        return threading.get_ident() in self._threads

    def begin(self) -> None:
        with self._changed:
            self._threads.add(threading.get_ident())

    def end(self) -> None:
        with self._changed:
            self._threads.discard(threading.get_ident())
            self._changed.notify_all()

    def wait(self) -> None:
        """Until none is left. The caller keeps new ones from beginning."""
        with self._changed:
            self._changed.wait_for(lambda: not self._threads)
