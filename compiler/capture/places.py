"""Where to point the user when a whole graph, or a whole model, runs eagerly."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from traceback import FrameSummary
from typing import Any

from torch import fx

from compiler.capture.origins import origin_of


def users_line(stack: Iterable[FrameSummary]) -> str:
    trace = "\n".join(f'File "{frame.filename}", line {frame.lineno or 0}, in {frame.name}' for frame in stack)
    return str(origin_of({"stack_trace": trace}))


def first_line(graph: fx.GraphModule) -> str:
    return next((str(origin_of(node.meta)) for node in graph.graph.nodes if node.meta.get("stack_trace")), "")


def definition_of(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
