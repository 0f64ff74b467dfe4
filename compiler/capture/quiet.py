"""Keeping rehearsals and tracers from printing, warning and logging."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TextIO


class Muted:
    """A stream that drops what this thread writes. Other threads, a progress bar's for one, go on as before."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.thread: int | None = threading.get_ident()
        self.was_written = False

    def write(self, text: str) -> int:
        if threading.get_ident() != self.thread:
            return self.stream.write(text)
        self.was_written |= bool(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def muting(name: str) -> Iterator[Muted]:
    """`name` is `stdout` or `stderr`."""
    muted = Muted(getattr(sys, name))
    setattr(sys, name, muted)
    try:
        yield muted
    finally:
        muted.thread = None  # A logging handler may have kept hold of it.
        if getattr(sys, name) is muted:
            setattr(sys, name, muted.stream)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For a tracer, whose complaints reach the user through the report."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with muting("stdout"), muting("stderr"), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
