"""Progress events, and how a view subscribes to them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from autotune.report.views import find_view, has_view

PHASES = {
    "cell": "Running the cell",
    "eager": "Running the model eagerly",
    "capture": "Capturing the model",
    "narrow": "Choosing each layer's format",
    "plan": "Planning kernels",
    "build": "Building kernels",
    "race": "Timing the best candidates",
    "check": "Checking against eager",
    "cluster": "Starting the cluster's workers",
    "kernels": "Tuning kernels",
    "model": "Tuning the whole model",
    "measure": "Timing against eager",
}

_INTERVAL = 0.1  # Seconds between two events of one phase, at the least.


@dataclass(frozen=True)
class Progress:
    """The whole state of one `compile` or `autotune` call, so that a view needs no memory."""

    phase: str = "eager"
    elapsed: float = 0.0
    """Seconds since the call began."""
    fraction: float | None = None
    """The share of the search that is done. None outside the search."""
    remaining: float | None = None
    """Seconds that the search has left."""
    trials: int = 0
    baseline_ms: float | None = None
    """The model's time before the search."""
    best_ms: float | None = None
    """The best so far. While kernels are tuned, it is estimated from their gains."""
    stopping: bool = False
    """The search was interrupted, and its best plan is being checked."""

    @property
    def title(self) -> str:
        return "Stopping, with the best so far" if self.stopping else PHASES.get(self.phase, self.phase)


Listener = Callable[[Progress], None]

_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the events of calls made in this block to `listener`, on the caller's thread, and open no view."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Publisher:
    def __init__(self, listener: Listener | None = None) -> None:
        self.listener = listener
        self._state = Progress()
        self._began = time.monotonic()
        self._sent = -_INTERVAL

    def update(self, **changes: Any) -> None:
        previous, elapsed = self._state, time.monotonic() - self._began
        self._state = replace(previous, elapsed=elapsed, **changes)
        if self.listener and (self._state.title != previous.title or elapsed - self._sent >= _INTERVAL):
            self._sent = elapsed
            self.listener(self._state)


@contextmanager
def publishing() -> Iterator[Publisher]:
    """Context manager that gives one call the `Publisher` of its progress."""
    from autotune.report.terminal import terminal_view

    with ExitStack() as stack:
        listener = _listener.get()
        if listener is None:
            display = (find_view("progress")() if has_view("progress") else None) or terminal_view()
            listener = None if display is None else stack.enter_context(display)
        yield Publisher(listener)
