"""A model's logging calls, as things to do once its graph has run."""

from __future__ import annotations

import logging
from collections.abc import Callable
from types import CodeType
from typing import Any

LEVELS = {name: getattr(logging, name.upper()) for name in ("debug", "info", "warning", "error", "critical")}
ROOT_FUNCTIONS = tuple(getattr(logging, name) for name in (*LEVELS, "log"))


def is_standard(logger: logging.Logger, name: str) -> bool:
    """Whether this method of it is the standard library's."""
    names = (name, "_log", "isEnabledFor")
    return all(getattr(getattr(logger, each), "__func__", None) is getattr(logging.Logger, each) for each in names)


def emitter(logger: logging.Logger, level: int, args: list[Any], code: CodeType, line: int) -> Callable[[], None]:
    """`args` are the message and its arguments. The record names the model's own line."""
    message, *rest = args

    def emit() -> None:
        if logger.isEnabledFor(level):
            place = code.co_filename, line
            logger.handle(logger.makeRecord(logger.name, level, *place, message, tuple(rest), None, code.co_name))

    return emit
