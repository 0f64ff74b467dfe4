"""Silences one thread's output, warnings, logging and notebook displays. Other threads go on as before."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

# It prints nothing. Until its handler has seen a record and removed itself, torch formats every graph and guard for it.
_TORCH_TRACE = "torch.__trace"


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
def _without_logging() -> Iterator[None]:
    """A handler holds the stream or the file that it was made with."""
    known = [logging.root, *logging.root.manager.loggerDict.values()]
    loggers = [each for each in known if isinstance(each, logging.Logger) and each.name != _TORCH_TRACE]
    handlers = {each for logger in loggers for each in logger.handlers}
    thread = _ThisThread()
    for handler in handlers:
        handler.addFilter(thread)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(thread)


class _Unpublished:
    """Stands in for IPython's publisher. An update adds no output, and is how progress is shown."""

    def __init__(self, publisher: Any) -> None:
        self._publisher, self.thread = publisher, _ThisThread()

    def publish(self, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("update") or not self.thread.match(""):
            self._publisher.publish(*args, **kwargs)

    def clear_output(self, *args: Any, **kwargs: Any) -> None:
        if not self.thread.match(""):
            self._publisher.clear_output(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._publisher, name)


@contextlib.contextmanager
def _without_displays() -> Iterator[None]:
    if (shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()) is None:
        yield
        return
    muted = shell.display_pub = _Unpublished(publisher := shell.display_pub)
    try:
        yield
    finally:
        muted.thread.ident = None
        if shell.display_pub is muted:
            shell.display_pub = publisher


@contextlib.contextmanager
def silently() -> Iterator[None]:
    """For re-running the user's Python, and for tracers, whose errors reach the user through the report."""
    with _muting("stdout"), _muting("stderr"), without_warnings(), _without_logging(), _without_displays():
        yield
