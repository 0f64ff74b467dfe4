"""Where to point the user when a whole graph, or a whole model, runs eagerly."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from traceback import FrameSummary
from typing import Any

from torch import fx

from compiler.capture.origins import is_users, origin_of


def users_line(stack: Iterable[FrameSummary]) -> str:
    """Nothing if all of the stack is in torch and nbtune."""
    lines = [f"{frame.filename}:{frame.lineno or 0}" for frame in stack if is_users(frame.filename)]
    return lines[-1] if lines else ""


def first_line(graph: fx.GraphModule) -> str:
    return next((str(origin_of(node.meta)) for node in graph.graph.nodes if node.meta.get("stack_trace")), "")


def definition_of(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code and is_users(code.co_filename):
        return f"{code.co_filename}:{code.co_firstlineno}"
    return getattr(function, "__qualname__", "")
