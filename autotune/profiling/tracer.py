"""Leaves a marker in torch's trace whenever the running line or module changes.

It adds no hook and no dispatch mode, since either changes what runs: hooks switch off fused layers and fail a
compiled model's guards, and under a mode it runs eagerly.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from autotune.profiler_private import Span, hide_from_dynamo
from autotune.profiling.places import Line, ModulePaths, Place
from autotune.profiling.trace import CALL, MARKER, Marker
from autotune.profiling.work import Work, work_of_spec
from compiler.capture.origins import is_users
from compiler.fusion.plan import Step
from compiler.ir.graph import Origin
from compiler.lowering.ops.table import kind_of
from compiler.support.source_files import is_installed
from compiler.support.torch_private import call_module

MOST_MARKERS = 100_000

_MODULE_CALL, _OPTIMIZER_STEP = call_module.__code__, Optimizer.profile_hook_step(print).__code__
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_INDUCTORS_KERNEL = re.compile(r"\s*((?:cpp|triton)_\w+)(?:\.run)?\(")
_OURS = tuple(os.path.join(_ROOT, package, "") for package in ("autotune", "notebook_ext"))


class _State(NamedTuple):
    lines: tuple[Line, ...] = ()
    modules: tuple[nn.Module, ...] = ()
    step: Step | None = None
    optimizer: Optimizer | None = None
    kernel: str = ""


class Tracer:
    def __init__(self, outer: tuple[Line, ...] = ()) -> None:
        """`outer` is the line that made the call, if that is not among the traced frames."""
        self._outer = self._state = _State(outer)
        self._states: list[_State] = []
        self._callers: list[_State] = []
        self._followed: dict[str, bool] = {}
        self._unfollowed: FrameType | None = None
        self._function, self._generated = self._trace, self._trace_generated
        self._first = self._functions = 0
        self._functions_before: list[int] = []
        self._kernel = contextlib.ExitStack()
        self.is_full = False
        self.codes: dict[int, CodeType] = {}
        """Those whose lines were followed."""

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Context manager that traces the Python functions called within it."""
        debugger = sys.gettrace()
        self._state, self._callers, self._unfollowed = self._outer, [], None
        self._first = len(self._states)
        with Span(CALL):
            self._mark(self._outer)
            sys.settrace(self._function)
            try:
                yield
            finally:
                sys.settrace(debugger)
                self._mark(self._outer)

    def step(self, step: Step) -> contextlib.AbstractContextManager[object]:
        """A span round one step of a compiled plan. Lines within a compiled call are Dynamo's, and are left out."""
        self._states.append(_State(self._state.lines[:1], self._state.modules, step))
        self._functions_before.append(self._functions)
        return Span(f"{MARKER}{len(self._states) - 1}")

    def markers(self, paths: ModulePaths) -> list[Marker]:
        markers, shares_of = [], functools.cache(paths.shares_of)
        counts = (later - earlier for earlier, later in itertools.pairwise([0, *self._functions_before]))
        for (lines, modules, step, optimizer, kernel), functions in zip(self._states, counts, strict=True):
            origin = _main_origin(step) if step else Origin()
            if origin.file and is_users(origin.file):
                lines = (*lines, Line(origin.file, origin.line))
            place = Place(lines, paths.path_of(modules, origin.module))
            place = place._replace(phase="optimizer", updated=shares_of(optimizer)) if optimizer else place
            place = place._replace(phase="backward") if step and step.phase == "backward" else place
            label, work = (step.spec.label, work_of_spec(step.spec)) if step else (kernel, Work())
            markers.append(Marker(place, label, work, functions))
        return markers

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        state, code = self._state, frame.f_code
        if event == "call":
            self._functions += 1
            if self._unfollowed:
                return None
            if code is _MODULE_CALL:
                frame.f_trace_lines = False
                self._mark(_State(state.lines, (*state.modules, frame.f_locals["self"])))
            elif code is _OPTIMIZER_STEP:
                frame.f_trace_lines = False
                self._mark(state._replace(optimizer=frame.f_locals["args"][0]))
            elif code.co_name == "_find_and_load":  # An import counts as the one line that asks for it.
                frame.f_trace_lines, self._unfollowed = False, frame
            elif self._follows(frame):
                self.codes[id(code)] = code
            else:
                return self._generated if _is_generated(frame.f_globals) else None
            self._callers.append(state)
        elif event == "line":
            line = Line(code.co_filename, frame.f_lineno or 0)
            self._mark(_State((*self._callers[-1].lines, line), state.modules, None, state.optimizer))
        elif event == "return":
            self._unfollowed = None
            self._mark(self._callers.pop())
        return self._function

    def _trace_generated(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Inductor's kernels leave no event of their own, so the line that calls one is spanned as a step."""
        self._kernel.close()
        if event == "line" and (name := _kernel_at(frame.f_code.co_filename, frame.f_lineno)):
            self._states.append(self._state._replace(kernel=name))
            self._functions_before.append(self._functions)
            self._kernel.enter_context(Span(f"{MARKER}{len(self._states) - 1}"))
        return self._generated

    def _mark(self, state: _State) -> None:
        number = len(self._states)
        if number - self._first > MOST_MARKERS:  # Only the outermost line from now on, and in the end not even that.
            state, self.is_full = _State(state.lines[:1]), True
            if number - self._first > 2 * MOST_MARKERS:
                sys.settrace(None)
            if state == self._state:
                return
        with Span(f"{MARKER}{number}"):
            self._states.append(state)
            self._functions_before.append(self._functions)
            self._state = state

    def _follows(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        if file not in self._followed:
            self._followed[file] = _is_model_code(file, frame.f_globals)
        return self._followed[file]


hide_from_dynamo(Tracer._trace.__code__)
hide_from_dynamo(Tracer._trace_generated.__code__)


def _is_generated(scope: dict[str, Any]) -> bool:
    return str(scope.get("__name__")).startswith("torch._inductor.runtime.compile_tasks.")


@functools.lru_cache(1 << 14)
def _kernel_at(file: str, line: int) -> str | None:
    match = _INDUCTORS_KERNEL.match(linecache.getline(file, line))
    return match[1] if match else None


def _is_model_code(file: str, scope: dict[str, Any]) -> bool:
    """Whether to trace a file: the user's, or a library's that uses torch. Other time goes to the calling line."""
    if file.startswith("<"):
        return scope.get("__name__") == "__main__" or file.startswith("<ipython")
    if not is_users(file) or file.startswith(_OURS) or _is_generated(scope):
        return False
    if is_installed(file):
        return any(value is torch or value is nn or value is torch.Tensor for value in list(scope.values()))
    return True


def _main_origin(step: Step) -> Origin:
    """The source line of a fused kernel's anchor, found by position since steps share specs."""
    spec = step.spec
    nodes = [node for node in spec.graph.nodes if kind_of(node) != "view" or node in spec.anchors]
    origins = list(dict.fromkeys(node.origin for node in nodes if str(node.origin)))
    if len(origins) == len(step.origins) and spec.anchors and spec.anchors[0].origin in origins:
        return step.origins[origins.index(spec.anchors[0].origin)]
    return step.origins[0] if step.origins else Origin()
