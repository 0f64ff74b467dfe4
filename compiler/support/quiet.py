"""Silences one thread's output, warnings and torch's logging. Other threads go on as before."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TextIO


class _ThisThread:
    """Matches the thread that created it, as a logging filter or as a warning filter's pattern."""

    def __init__(self) -> None:
        self.ident: int | None = threading.get_ident()

    def match(self, text: str) -> bool:
        return threading.get_ident() == self.ident

    def filter(self, record: logging.LogRecord) -> bool:
        return threading.get_ident() != self.ident


class _Muted:
    def __init__(self, stream: TextIO) -> None:
        self.stream, self.thread = stream, _ThisThread()

    def write(self, text: str) -> int:
        return len(text) if self.thread.match(text) else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def _muting(name: str) -> Iterator[None]:
    muted = _Muted(getattr(sys, name))
    setattr(sys, name, muted)
    try:
        yield
    finally:
        muted.thread.ident = None  # A logging handler may have kept hold of it.
        if getattr(sys, name) is muted:
            setattr(sys, name, muted.stream)


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Ignores this thread's warnings. `catch_warnings` would drop every thread's, and undo filters added meanwhile."""
    thread = _ThisThread()
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", thread, Warning, None, 0))
    try:
        yield
    finally:
        thread.ident = None
        with contextlib.suppress(ValueError):  # Someone has reset them.
            filters.remove(entry)


@contextlib.contextmanager
def silently() -> Iterator[None]:
    """Mutes this thread's stdout and warnings, for re-running the user's Python."""
    with _muting("stdout"), without_warnings():
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Also mutes stderr and torch's logging, for tracers. Their errors reach the user through the report."""
    known = list(logging.root.manager.loggerDict.items())
    loggers = [each for name, each in known if name.startswith("torch.") and isinstance(each, logging.Logger)]
    thread = _ThisThread()
    for logger in loggers:
        logger.addFilter(thread)
    try:
        with silently(), _muting("stderr"):
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(thread)
