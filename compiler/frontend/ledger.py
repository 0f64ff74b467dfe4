"""Counts the user's calls, and keeps the cause of each eager one and of each compilation."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from compiler.frontend.kinds import label_of
from compiler.runtime.lanes import make_room_for_eager
from compiler.support.errors import BadInputs
from compiler.support.event import Event

BUSY = "Another thread was compiling."
CAPTURING = "The call needed compiling, and was made within the capture of a CUDA graph."
BAD_INPUTS = "The model raises an error on these inputs."
_MAX_REASONS, _MAX_COMPILATIONS = 64, 256
_OTHER = "Other reasons, too many to list."
_EARLIER = "Earlier compilations, too many to list."


@dataclass
class Outcome:
    """What a call through Dynamo met. Its frames and graphs fill in `this_thread.outcome`."""

    ran_compiled: bool = False
    obstacle: str | None = None
    """Why a frame or a graph ran eagerly."""
    cause: str | None = None
    """Why the first of its frames was compiled, if any was."""
    compile_seconds: float = 0.0


class _Thread(threading.local):
    counts = True
    """False within `own_calls`."""
    is_compiling = False
    run: Any = None
    """That of a job, which is to see this thread's calls."""

    def __init__(self) -> None:
        self.outcome = Outcome()


this_thread = _Thread()


@contextlib.contextmanager
def own_calls() -> Iterator[None]:
    """This thread's calls are checks or timings, which no ledger counts."""
    before, this_thread.counts = this_thread.counts, False
    try:
        yield
    finally:
        this_thread.counts = before


@contextlib.contextmanager
def one_compilation() -> Iterator[None]:
    """The caller enters all that this thread compiles meanwhile as one event."""
    before = this_thread.is_compiling, this_thread.outcome  # It may be within another model's call.
    this_thread.is_compiling, this_thread.outcome = True, Outcome()
    try:
        yield
    finally:
        this_thread.is_compiling, this_thread.outcome = before


@contextlib.contextmanager
def recompiling(cause: str) -> Iterator[None]:
    """Around a compilation in the middle of a call. All those of one call make one event."""
    outcome, began = this_thread.outcome, time.perf_counter()
    before, outcome.cause = outcome.compile_seconds, outcome.cause or cause
    try:
        yield
    finally:
        outcome.compile_seconds = before + time.perf_counter() - began


class RunEagerly(BaseException):
    """Raised by a whole call's graph before anything has changed, to have the user's own Python make the call."""

    def __init__(self, reason: str, error: Exception | None = None, is_pure: bool = False) -> None:
        """`error` is a fault of the compiled code's, unless eager raises too. A pure call edits no weight."""
        self.reason, self.error, self.is_pure = reason, error, is_pure


class Ledger:
    """One for a model. Any thread may write to it, and its size is bounded."""

    def __init__(self) -> None:
        self.compiled_calls = 0
        """A compiled call adds `this_thread.counts`."""
        self._events: dict[str | int, Event] = {}
        """Eager ones by reason and compilations by number, in the order in which they first happened."""
        self._reasons = self.compilations = 0
        self._lock = threading.RLock()

    @property
    def events(self) -> list[Event]:
        with self._lock:
            return list(self._events.values())

    @property
    def calls(self) -> dict[str, int]:
        eager = sum(event.count for event in self.events if event.kind == "eager")
        return {"compiled": self.compiled_calls, "eager": eager}

    def eager(self, reason: str, inputs: str, seconds: float = 0.0) -> None:
        """Counts one call. Calls are merged by `reason`, so it should name no size."""
        if not this_thread.counts:
            return
        with self._lock:
            if reason not in self._events:
                self._reasons += 1
                reason = reason if self._reasons <= _MAX_REASONS else _OTHER
            self._add(reason, "eager", reason, inputs, seconds)

    def run_eagerly(self, reason: str, inputs: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Makes the call and counts it, even if it raises."""
        make_room_for_eager()
        began = time.perf_counter()
        try:
            return forward(*args, **kwargs)
        finally:
            self.eager(reason, inputs, time.perf_counter() - began)

    def compiled(self, reason: str, inputs: str, seconds: float) -> None:
        """Enters one compilation. The first and the latest stay, and those between are merged."""
        with self._lock:
            self._add(self.compilations, "compiled", reason, inputs, seconds)
            self.compilations += 1
            if (oldest := self.compilations - _MAX_COMPILATIONS) > 0:
                old = self._events[oldest]
                del self._events[oldest]
                self._add(-1, "compiled", _EARLIER, old.inputs, old.seconds)

    def run_graphs(
        self, tensors: Sequence[Any], otherwise: Callable[[], str], run: Callable[..., Any], *args: Any
    ) -> Any:
        """Makes a call that may run graphs, Python or both, and counts it as its `Outcome` says.

        `otherwise` gives the reason if no graph ran and none says why. A `RunEagerly` is left for its catcher to count.
        """
        outer, outcome, began, is_made = this_thread.outcome, Outcome(), time.perf_counter(), True
        this_thread.outcome = outcome
        try:
            return run(*args)
        except (RunEagerly, BadInputs):
            is_made = False
            raise
        finally:
            this_thread.outcome = outer
            if outcome.cause and not this_thread.is_compiling:
                self.compiled(outcome.cause, label_of(tensors), outcome.compile_seconds)
            if is_made and outcome.ran_compiled:
                self.compiled_calls += this_thread.counts
            elif is_made:
                seconds = time.perf_counter() - began - outcome.compile_seconds
                self.eager(outcome.obstacle or otherwise(), label_of(tensors), seconds)

    def _add(self, key: str | int, kind: Literal["compiled", "eager"], reason: str, inputs: str, spent: float) -> None:
        old = self._events.get(key)
        count, seconds = (old.count, old.seconds) if old else (0, 0.0)
        self._events[key] = Event(kind, reason, inputs, count + 1, seconds + spent)
