"""A model's logging calls and warnings, kept aside and issued whenever its graph runs, so they break no graph."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable

from compiler.frontend.dynamo.hooks_private import MISS, real_argument
from compiler.frontend.dynamo.trace import Trace

_LEVELS = {name: getattr(logging, name.upper()) for name in ("debug", "info", "warning", "error", "critical")}
_ROOT_FUNCTIONS = tuple(getattr(logging, name) for name in (*_LEVELS, "log"))


class Logs:
    """For one trace, to which it adds what it defers."""

    def __init__(self, trace: Trace, defers_logs: bool, defers_warnings: bool) -> None:
        self._trace, self._defers_logs, self._defers_warnings = trace, defers_logs, defers_warnings

    def answer(self, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The result of `warnings.warn` or of a function of `logging`, if Dynamo is not to trace it. Else `MISS`."""
        if function is warnings.warn and self._defers_warnings and (warning := _warning(tx, args, kwargs)):
            self._trace.warnings.append(warning)
            return None
        if any(function is each for each in _ROOT_FUNCTIONS) and (logging.root.handlers or self._defers_logs):
            answer = self._logger_answer(tx, logging.root, function.__name__, args, kwargs)
            if answer is not MISS and not logging.root.handlers:
                self._trace.logs.insert(0, logging.basicConfig)
            return answer
        if function is logging.getLogger and not kwargs:
            return function(*map(real_argument, args))
        return MISS

    def call_method(
        self, original: Callable[..., Any], variable: Any, tx: Any, name: str, args: Any, kwargs: Any
    ) -> Any:
        """A hook for a logger's methods. A message that is logged only once is logged now."""
        method = getattr(variable.value, name, None)
        if method is not None and hasattr(method, "cache_info") and not kwargs:
            method(*map(real_argument, args))
            return ConstantVariable.create(None)
        answer = self._logger_answer(tx, variable.value, name, args, kwargs)
        return original(variable, tx, name, args, kwargs) if answer is MISS else ConstantVariable.create(answer)

    def _logger_answer(self, tx: Any, logger: logging.Logger, name: str, args: Any, kwargs: Any) -> Any:
        """A message that no one would see, or that holds only constants, needs no graph break. Else `MISS`."""
        level = _LEVELS.get(name)
        if name in ("log", "isEnabledFor") and args and args[0].is_python_constant():
            level, args = args[0].as_python_constant(), args[1:]
        if type(level) is not int:
            return MISS
        is_enabled = logger.isEnabledFor(level)
        if name == "isEnabledFor" or not is_enabled:
            self._trace.assumptions.add_test(
                lambda: logger.isEnabledFor(level) == is_enabled, "A logger's level changed."
            )
            return is_enabled if name == "isEnabledFor" else None
        if kwargs or not (self._defers_logs and args and _is_standard(logger, name) and all(map(_is_literal, args))):
            return MISS
        values = [each.as_python_constant() for each in args]
        self._trace.logs.append(_emitter(logger, level, values, tx.f_code, tx.lineno))
        return None


def _is_literal(variable: Any) -> bool:
    """Whether it would be printed alike in every call."""
    if not variable.is_python_constant():
        return False
    value = variable.as_python_constant()
    return ConstantVariable.is_literal(value) or isinstance(value, torch.dtype | torch.device)


def _is_standard(logger: logging.Logger, name: str) -> bool:
    """Whether this method of it is the standard library's."""
    names = (name, "_log", "isEnabledFor")
    return all(getattr(getattr(logger, each), "__func__", None) is getattr(logging.Logger, each) for each in names)


def _emitter(logger: logging.Logger, level: int, args: list[Any], code: CodeType, line: int) -> Callable[[], None]:
    """`args` are the message and its arguments. The record names the model's own line."""
    message, *rest = args

    def emit() -> None:
        if logger.isEnabledFor(level):
            place = code.co_filename, line
            logger.handle(logger.makeRecord(logger.name, level, *place, message, tuple(rest), None, code.co_name))

    return emit


def _warning(tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Callable[[], None] | None:
    """What issues it, from the line that it stands on."""
    given = dict(zip(("message", "category"), args, strict=False)) | kwargs
    try:
        message = given["message"].as_python_constant()
        category = given["category"].as_python_constant() if "category" in given else UserWarning
    except (KeyError, NotImplementedError):
        return None
    place = tx.f_code.co_filename, tx.lineno, tx.f_globals.get("__name__")
    registry = tx.f_globals.setdefault("__warningregistry__", {})
    return functools.partial(warnings.warn_explicit, message, category or UserWarning, *place, registry)
