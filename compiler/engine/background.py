"""One thread that builds plans while the user's calls go on.

It shares the GIL with them, and a call would wait for it again after every op. So it pauses during calls, and works in
the gaps between them.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

from compiler.support.pacing import give_way, pace_this_thread

_IDLE_S = 0.005  # A shorter gap between two calls is the user's own loop.
_STRETCH_S = 0.001  # It lets go of the GIL this often, for the user's other code.
_LENT_S = 0.04  # How long a call waits for an urgent job.
# Pairs of its longest pause and the time that it then gets, even within a call. Slow calls would otherwise starve it.
_SHARE_S, _URGENT_SHARE_S = (0.5, 0.01), (2 * _LENT_S, _LENT_S)


class _Exiting(BaseException):
    pass


@dataclass(eq=False)
class _Job:
    work: Callable[[], Any]
    is_urgent: bool
    future: futures.Future[Any] = field(default_factory=futures.Future)


class Background:
    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._calls: list[None] = []
        """An item for each call that is under way."""
        self._last_call = self._free_until = self._last_pause = 0.0
        self._is_exiting = False

    def submit(self, work: Callable[[], Any], is_urgent: bool) -> futures.Future[Any]:
        """Calls that leave no gaps lend an urgent job some of their time, since it will soon pay that back."""
        with self._lock:
            self._jobs.append(job := _Job(work, is_urgent))
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="nbtune-plans", daemon=True)
                self._thread.start()
        return job.future

    def around(self, call: Callable[..., Any], *args: Any) -> Any:
        """Makes one of the user's calls."""
        if self._jobs and not self._calls and time.monotonic() - self._last_call < _IDLE_S:
            self._lend()
        self._calls.append(None)
        try:
            return call(*args)
        finally:
            self._last_call = time.monotonic()
            self._calls.pop()

    @contextlib.contextmanager
    def unhindered(self) -> Iterator[None]:
        """Context manager around a wait for its jobs."""
        self._free_until = float("inf")
        try:
            yield
        finally:
            self._free_until = 0.0

    def wait(self) -> None:
        with self.unhindered():
            futures.wait([job.future for job in list(self._jobs)])

    def stop(self) -> None:
        """A daemon thread that is within torch when Python ends would abort the process."""
        self._is_exiting = True
        if thread := self._thread:
            thread.join()

    def _lend(self) -> None:
        if urgent := [job.future for job in list(self._jobs) if job.is_urgent]:
            self._free_until = max(self._free_until, time.monotonic() + _LENT_S)
            futures.wait(urgent, _LENT_S)

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._thread = None
                    return
                job = max(self._jobs, key=lambda job: job.is_urgent)
            pace_this_thread(functools.partial(self._pause, *(_URGENT_SHARE_S if job.is_urgent else _SHARE_S)))
            try:
                give_way()
                job.future.set_result(job.work())
            except BaseException as error:
                job.future.set_exception(error)
            with self._lock:
                self._jobs.remove(job)
            del job

    def _pause(self, longest_pause: float, forced: float) -> None:
        began = now = time.monotonic()
        while now > self._free_until and (self._calls or now - self._last_call < _IDLE_S) and not self._is_exiting:
            time.sleep(_STRETCH_S)
            if (now := time.monotonic()) - began > longest_pause:
                self._free_until = now + forced
        if self._is_exiting:
            raise _Exiting
        if now - self._last_pause > _STRETCH_S:
            time.sleep(0)
            self._last_pause = time.monotonic()


background = Background()
atexit.register(background.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=background.__init__)  # type: ignore[misc]
