"""Capture by Dynamo, which guards all that the model reads and goes round what it cannot trace."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from compiler.capture.fx_graphs import output_values, returned_inputs
from compiler.capture.symbols_private import hint_of
from compiler.capture.tracing_private import set_frame_callback
from compiler.frontend.dynamo import frames_private as dynamo
from compiler.frontend.dynamo.rules_private import OPTIMIZERS, FragmentRules, Rules
from compiler.frontend.dynamo.steps_private import StepRules
from compiler.frontend.dynamo.symbols_private import SymbolRules
from compiler.frontend.dynamo.trace import Assumptions, GraphBreak, Trace
from compiler.frontend.dynamo.varying import NotGeneral, Varying
from compiler.frontend.ledger import BUSY, CAPTURING, recompiling, this_thread
from compiler.frontend.libraries import is_triton_launch
from compiler.runtime.cuda_graph import is_capturing
from compiler.support.lock import compile_lock_if_free
from compiler.support.structure import flatten

MAX_VERSIONS = 8
"""How often one function is traced again for one input shape, when values that it reads keep changing."""
_MAX_LAYERS = 64
_MAX_LOOP_BREAKS = 16  # Each costs a trace, and nests a frame that keeps its tensors alive.
_NEW_CODE = "The call reached code that was not compiled yet."

Graph = TypeVar("Graph", bound=Callable[[Sequence[Tensor]], Sequence[Any]])
Graph_co = TypeVar("Graph_co", covariant=True)
Forward = Callable[..., Any]


class _Stop(BaseException):
    """Ends a `peek` before the call has an effect."""


class Compiler(Protocol[Graph_co]):
    def compile_whole(self, trace: Trace, forward: Forward, arguments: Any) -> Graph_co: ...
    def compile_fragment(self, trace: Trace) -> Callable[[Sequence[Tensor]], Sequence[Any]] | None:
        """None leaves the frame to Python."""

    def objection(self, forward: Forward) -> str | None:
        """Why the call is not to be traced, as things are now."""

    def on_break(self, found: GraphBreak) -> None: ...
    def on_overgrown_size(self) -> None: ...
    def on_too_many_versions(self, code: CodeType | None) -> None:
        """`code` is None for the whole call."""


@dataclass
class Peek(Generic[Graph]):
    """What a call that is one graph would do."""

    graph: Graph
    tensors: Sequence[Tensor]
    outputs: list[Any] | None = None
    """Stand-ins for the graph's outputs. None if the call changes Python objects, and so was not completed."""
    result: Any = None
    """The call's result, made of those."""


@dataclass
class _Version:
    """One accepted trace. Dynamo's caches outlive a capture, so they refer to this only weakly."""

    graph: Any = None
    assumptions: Assumptions = field(default_factory=Assumptions)
    stand_ins: Callable[[Sequence[Tensor]], list[Any]] | None = None


class _Thread(threading.local):
    peeks: list[Peek[Any]] | None = None
    """A list while this thread is in `peek`."""
    only_matches = False


_thread = _Thread()
_abandoned: list[CodeType] = []


def _enter(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Dynamo does not start in torch's own files, but follows a call into them.
    if not is_traced() and state.peeks is not None:  # type: ignore[name-defined]  # noqa: F821
        raise stop  # type: ignore[name-defined]  # noqa: F821
    return forward(*args, **kwargs)


def entry_point() -> Forward:
    """A copy of `_enter` of its own, since Dynamo keeps its results on the code object and in its globals."""
    scope = {"__name__": __name__, "__builtins__": __builtins__}
    scope |= {"is_traced": torch.compiler.is_dynamo_compiling, "state": _thread, "stop": _Stop}
    enter = FunctionType(_enter.__code__.replace(), scope)
    dynamo.always_trace(enter.__code__)
    return enter


def trace_only(callback: Any, enter: Forward, *call: Any) -> Peek[Any] | None:
    """Offer the call to Dynamo, but let none of the user's Python run."""
    peeks: list[Peek[Any]] = []
    outer, _thread.peeks = _thread.peeks, peeks
    prior = set_frame_callback(callback)
    try:
        result = enter(*call)
        peeks[0].result = result
    except _Stop:
        pass
    finally:
        set_frame_callback(prior)
        _thread.peeks = outer
    return peeks[0] if peeks else None


class DynamoCapture(Generic[Graph]):
    """The model for one kind of call: one graph if it can be, and else fragments with Python between them."""

    def __init__(
        self,
        compiler: Compiler[Graph],
        whole_rules: Callable[[], Rules],
        trains: bool = False,
        varying: Varying | None = None,
        defers: bool = False,
    ) -> None:
        """`whole_rules` makes those for each trace of the whole call. `defers` is for a training step's calls."""
        while _abandoned:  # Here, since a finalizer could run in the middle of one of Dynamo's lookups.
            dynamo.forget_if_abandoned(_abandoned.pop())
        self._compiler, self._whole_rules, self._trains = compiler, whole_rules, trains
        self._enter, self._varying, self._defers = entry_point(), varying, defers
        self._accepted: list[_Version] = []
        self._counts: defaultdict[int, float] = defaultdict(float)
        self._skipped: set[int] = set()
        """Dynamo would skip these for good, and so hide their graph breaks from the next model."""
        self._is_warm, self._loop_breaks = False, 0
        self._codes: list[CodeType] = []
        self._causes: dict[int, str] = {}
        """Why each function was last traced."""
        on_frame = weakref.WeakMethod(self._on_frame)
        self._callback = dynamo.frame_callback(lambda frame: on_frame()(frame), on_frame)  # type: ignore[misc]
        weakref.finalize(self, _abandoned.extend, self._codes)

    @property
    def versions(self) -> int:
        return len(self._accepted)

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """May raise `RunEagerly`."""
        if self._skipped:
            dynamo.offer_sequentials()
        prior = set_frame_callback(self._callback)
        try:
            return self._enter(forward, args, kwargs)
        finally:
            set_frame_callback(prior)
            self._is_warm = True

    def peek(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Peek[Graph] | None:
        """Check the guards, and trace and compile if need be, but do not make the call. None unless it is one graph."""
        try:
            return trace_only(self._callback, self._enter, forward, args, kwargs)
        finally:
            self._is_warm |= bool(self._accepted)

    def match(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Peek[Graph] | None:
        """As `peek`, but None if the call would have to be traced."""
        _thread.only_matches = True
        try:
            return trace_only(self._callback, self._enter, forward, args, kwargs)
        finally:
            _thread.only_matches = False

    def _on_frame(self, frame: dynamo.Frame) -> Any:
        code, is_whole = frame.code, frame.code is self._enter.__code__
        if _thread.only_matches:
            return dynamo.SKIP_WITH_CALLEES
        if id(code) in self._skipped:
            return dynamo.SKIP_FRAME
        if code.co_filename.startswith(OPTIMIZERS) or is_triton_launch(code):
            return dynamo.SKIP_WITH_CALLEES
        if is_whole and (reason := self._compiler.objection(frame.variables["forward"])):
            this_thread.outcome.obstacle = reason
            return dynamo.SKIP_WITH_CALLEES
        with compile_lock_if_free() as is_held:  # If not, a later call compiles.
            if not is_held or is_capturing():
                this_thread.outcome.obstacle = CAPTURING if is_held else BUSY
                return dynamo.SKIP_WITH_CALLEES
            if self._counts[id(code)] >= MAX_VERSIONS:
                self._compiler.on_too_many_versions(None if is_whole else code)
                this_thread.outcome.obstacle = (
                    "The model reads a value that keeps changing, and is compiled for no more of them. "
                    f"The last change that it followed: {self._causes[id(code)]}"
                )
                return dynamo.SKIP_WITH_CALLEES
            # Within the first call, each of a model's like layers may need a version of its own. So does
            # each step of a loop, whenever its branch is first taken.
            self._counts[id(code)] += 1 if self._is_warm and not frame.is_within_loop else MAX_VERSIONS / _MAX_LAYERS
            self._codes.append(code)
            peeks, _thread.peeks = _thread.peeks, None
            try:
                self._causes[id(code)] = cause = self._cause(frame)
                with recompiling(cause):
                    return self._compile(frame, is_whole)
            finally:
                _thread.peeks = peeks

    def _cause(self, frame: dynamo.Frame) -> str:
        for version in self._accepted:
            version.assumptions.failure = None
        guard = frame.failed_guard()
        return guard or next(filter(None, (each.assumptions.failure for each in self._accepted)), _NEW_CODE)

    def _compile(self, frame: dynamo.Frame, is_whole: bool) -> Any:
        """With ever fewer symbols, until it works."""
        varying, call = self._varying, frame.variables
        # In a first call, like layers with other constants would pass for a float that changes.
        if varying and (is_whole or self._is_warm or varying.dims or varying.has_floats):
            tensors = flatten((call["args"], call["kwargs"]))[1] if is_whole else None
            for attempt in varying.attempts(is_whole):
                symbols = SymbolRules(attempt, tensors, frame.code.co_qualname)
                with contextlib.suppress(NotGeneral):
                    return self._compile_with(frame, is_whole, symbols)
            varying.floats.rigid |= symbols.floats
            if symbols.is_overgrown:
                self._compiler.on_overgrown_size()
        return self._compile_with(frame, is_whole, SymbolRules())

    def _compile_with(self, frame: dynamo.Frame, is_whole: bool, symbols: SymbolRules) -> Any:
        version = _Version()
        weak = weakref.ref(version)
        rules = self._whole_rules() if is_whole else FragmentRules(self._loop_breaks < _MAX_LOOP_BREAKS, self._trains)
        steps = StepRules(rules.trace, self._defers) if self._trains else None
        trace = frame.trace(rules, lambda *tensors: _run(weak(), tensors), symbols, steps)
        trace.varying = symbols.seen
        if symbols.are_to_blame(trace):
            trace.inputs.clear()
            raise NotGeneral
        self._loop_breaks += trace.resumes_loop
        for found in trace.breaks:
            self._compiler.on_break(found)
        try:
            is_refused = trace.is_refused or (is_whole and (trace.breaks or trace.graph is None))
            is_usable = frame.has_bytecode and not is_refused
            if is_usable and is_whole:
                call = frame.variables
                version.graph = self._compiler.compile_whole(trace, call["forward"], (call["args"], call["kwargs"]))
                version.stand_ins = None if trace.changed or trace.wraps_results else _stand_ins(trace)
            elif is_usable and trace.graph is not None:
                version.graph = self._compiler.compile_fragment(trace)
                is_usable = version.graph is not None
        finally:
            trace.inputs.clear()  # Dynamo's frames linger in cycles, and would hold the call's tensors.
        if not is_usable:
            self._skipped.add(id(frame.code))
            return dynamo.SKIP_FRAME
        version.assumptions = trace.assumptions
        self._accepted.append(version)
        return frame.accept(lambda: (found := weak()) is not None and found.assumptions.hold())


def _run(version: Any, tensors: Sequence[Tensor]) -> Sequence[Any]:
    """The first thing that a frame's new bytecode does. Its changes to Python objects come after."""
    if (peeks := _thread.peeks) is None:
        return version.graph(tensors)
    peeks.append(peek := Peek(version.graph, tensors))
    if version.stand_ins is None:
        raise _Stop
    peek.outputs = outputs = version.stand_ins(tensors)
    return outputs


def _stand_ins(trace: Trace) -> Callable[[Sequence[Tensor]], list[Any]]:
    assert trace.graph is not None
    inputs = returned_inputs(trace.graph)  # The bytecode may store one back where it came from.
    values = [torch.empty(0) if isinstance(each, Tensor) else hint_of(each) for each in output_values(trace.graph)]
    return lambda tensors: [tensors[inputs[place]] if place in inputs else each for place, each in enumerate(values)]
