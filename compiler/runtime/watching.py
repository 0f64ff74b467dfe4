"""Lets a profiler see a call step by step, which the replay of a CUDA graph hides."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from compiler.fusion.plan import Step

Watcher = Callable[[Step], AbstractContextManager[object]]

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)
current_watcher = _watcher.get


@contextmanager
def watching_steps(around: Watcher) -> Iterator[None]:
    """In this thread, programs launch their steps one by one on one stream, each within `around(step)`."""
    token = _watcher.set(around)
    try:
        yield
    finally:
        _watcher.reset(token)
