"""Runs Dynamo on one frame, under our settings and rules."""

from __future__ import annotations

import contextlib
import random
import threading
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._C._dynamo import eval_frame
from torch._dynamo import config, convert_frame, guards, symbolic_convert, utils
from torch._dynamo.exc import InternalTorchDynamoError
from torch._dynamo.hooks import Hooks
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch.utils._python_dispatch import _disable_current_modes

from compiler.capture.subclasses import unwrapped
from compiler.capture.symbols_private import SYMBOLIC, hint_of
from compiler.capture.tracing_private import sparing_generators
from compiler.frontend.dynamo.guards_private import explain
from compiler.frontend.dynamo.loops_private import TUPLE_ITERATOR
from compiler.frontend.dynamo.rules_private import Rules
from compiler.frontend.dynamo.runnable import make_runnable
from compiler.frontend.dynamo.steps_private import StepRules
from compiler.frontend.dynamo.symbols_private import SymbolRules
from compiler.frontend.dynamo.trace import GraphBreak, Trace
from compiler.ir.symbols import box
from compiler.support.errors import summarize
from compiler.support.quiet import silently

SKIP_FRAME = ConvertFrameReturn(apply_to_code=False)
"""Run this call of the frame as Python. The functions that it calls are still offered."""
SKIP_WITH_CALLEES = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)

_OUR_GUARD = "nbtune"
_SEQUENTIAL = nn.Sequential.forward.__code__
_OFFERED = FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT)
_SETTINGS = {
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": False,
    "specialize_int": True,
    "specialize_float": True,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "skip_nnmodule_hook_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_numpy_random_stream": True,
    "record_runtime_overhead": False,
    # These limits count every model that ever shared a function. The caller keeps its own count.
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
}
# Newer releases do in C++ what `sparing_generators` keeps older ones from doing in Python.
_REWINDS_AFTER_CALLBACK = "py_rng_state" not in convert_frame.preserve_global_state(print).__code__.co_varnames
_set_state, _threads_to_rewind, _rewinds_lock = random.setstate, set[int](), threading.Lock()


class Frame:
    """A call of a Python function that is about to start."""

    def __init__(self, frame: Any, convert: Callable[[], Any], backend: _Backend) -> None:
        self.code: CodeType = frame.f_code
        self.variables: dict[str, Any] = frame.f_locals
        self._globals: dict[str, Any] = frame.f_globals
        self._convert, self._backend = convert, backend
        self._result: Any = None

    def trace(
        self, rules: Rules, run: Callable[..., Any], symbols: SymbolRules | None = None, steps: StepRules | None = None
    ) -> Trace:
        """`run` takes the graph's place in the frame's new bytecode."""
        trace, known = rules.trace, len(utils.graph_break_reasons)
        self._backend.pending, self._result = (trace, run), None
        refusals: list[GraphBreak] = []
        try:
            with (
                config.patch(_SETTINGS | rules.settings),
                silently(),
                sparing_generators(),
                rules.applied(),
                (symbols or SymbolRules()).applied(),
                steps.applied() if steps else contextlib.nullcontext(),
                _noting_refusals(refusals),
                # For a log's sake, it would tokenize each source file that has an op.
                mock.patch.object(symbolic_convert, "get_funcname", lambda file, line: None),
                # For another's, it would flush the CPU's caches and time the guards.
                mock.patch.object(guards, "profile_guard_manager", lambda *args: 0.0),
            ):
                self._result = self._convert()
        except Exception as error:  # If the fault is the model's, running the frame eagerly raises it again.
            start = traceback.FrameSummary(self.code.co_filename, self.code.co_firstlineno, self.code.co_name)
            stack, trace.error = getattr(error, "real_stack", None) or [start], error
            if isinstance(error, AssertionError | IndexError):  # Dynamo wraps all its faults but these.
                trace.breaks.append(GraphBreak(summarize(error), stack, is_crash=True))
            else:
                trace.breaks.append(GraphBreak(str(error), stack, isinstance(error, InternalTorchDynamoError)))
        finally:
            self._backend.pending = None
            for each in utils.graph_break_reasons[known:]:
                # Within a statement, Dynamo goes back to its start and forgets why.
                is_vague = each.reason == "step_unsupported" and refusals
                trace.breaks.append(refusals[-1] if is_vague else GraphBreak(each.reason, each.user_stack))
            del utils.graph_break_reasons[known:]
        return trace

    def failed_guard(self) -> str | None:
        """Why its last used version does not serve this call. None if it has none, or if `accept`'s guard failed."""
        for entry in eval_frame._debug_get_cache_entry_list(self.code):
            if entry.backend is self._backend:
                try:
                    guard = entry.guard_manager.check_verbose(self.variables).verbose_code_parts[0]
                except Exception:  # Dynamo drops the guards of a version once an object that they name is freed.
                    guard = ""
                return None if guard == _OUR_GUARD else explain(guard, self.variables, self._globals)
        return None

    @property
    def is_within_loop(self) -> bool:
        """Whether it is the rest of a loop that had a graph break."""
        return any(type(each) is TUPLE_ITERATOR for each in self.variables.values())

    @property
    def has_bytecode(self) -> bool:
        return self._result is not None and self._result.guarded_code is not None

    def accept(self, guard: Callable[[], bool]) -> Any:
        """The callback's answer that runs the last trace, now and whenever Dynamo's guards and `guard` hold."""
        self._result.guarded_code.guard_manager.root.add_lambda_guard(lambda variables: guard(), [_OUR_GUARD], None)
        return self._result


def _noting_refusals(refusals: list[GraphBreak]) -> contextlib.AbstractContextManager[Any]:
    log = InstructionTranslatorBase.log_graph_break

    def note(tx: Any, *args: Any, **kwargs: Any) -> None:
        if (error := kwargs.get("exc")) is not None:
            refusals.append(GraphBreak(str(error), error.real_stack))
        log(tx, *args, **kwargs)

    return mock.patch.object(InstructionTranslatorBase, "log_graph_break", note)


class _Backend:
    """Dynamo files what it compiles under this object, so each callback finds only its own."""

    def __init__(self, is_alive: Callable[[], object]) -> None:
        self.is_alive = is_alive
        self.pending: tuple[Trace, Callable[..., Any]] | None = None

    def __call__(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        assert self.pending is not None
        trace, run = self.pending
        names = [node.meta["grapharg"].source.name for node in graph.graph.find_nodes(op="placeholder")]
        make_runnable(graph)
        if plain := unwrapped(graph, inputs):
            graph, inputs, names = plain.graph, plain.inputs_of(inputs), [names[place] for place in plain.sources]
            run, trace.wraps_results = plain.around(run), plain.wraps_results
        trace.graph, trace.inputs = graph, [each if isinstance(each, torch.Tensor) else _boxed(each) for each in inputs]
        for place, source in enumerate(names):
            if "L['args']" in source or "L['kwargs']" in source or "from_numpy" in source:
                trace.arguments.add(place)
        return run


def _boxed(value: Any) -> Any:
    return box(hint_of(value)) if isinstance(value, SYMBOLIC) else value


class _Converter:
    def __init__(self, on_frame: Callable[[Frame], Any], backend: _Backend) -> None:
        self._on_frame, self._backend = on_frame, backend
        self._torchdynamo_orig_backend = convert_frame.convert_frame_assert(backend, one_graph=False)

    def __call__(self, frame: Any, cache_entry: Any, hooks: Any, frame_state: Any, skip: int = 0) -> Any:
        def convert() -> Any:
            return self._torchdynamo_orig_backend(frame, cache_entry, hooks, frame_state, skip=skip + 1)

        return self._on_frame(Frame(frame, convert, self._backend))

    def _clone_with_backend(self, backend: Any) -> _Converter:
        """Within DDP, Dynamo offers a backend that splits graphs by bucket. We keep our own."""
        return self


class _Callback(convert_frame.CatchErrorsWrapper):
    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        try:
            if not _is_of_sequential(frame.f_code):
                return super().__call__(frame, cache_entry, frame_state)
            if config.disable or torch._C._len_torch_dispatch_stack():
                return SKIP_FRAME
            with convert_frame.compile_lock, _disable_current_modes():
                return self._torchdynamo_orig_backend(frame, cache_entry, self.hooks, frame_state, skip=1)
        finally:
            if _REWINDS_AFTER_CALLBACK:
                _skip_next_rewind()


def _is_of_sequential(code: CodeType) -> bool:
    """Dynamo starts in none of torch's files, and so would leave a whole `Sequential` to Python for one layer."""
    is_resumed = code.co_filename == _SEQUENTIAL.co_filename and code.co_name.startswith("torch_dynamo_resume_in")
    return code is _SEQUENTIAL or is_resumed


def offer_sequentials() -> None:
    """A `torch.compile` that meets one marks it as not to be offered again. It will only mark it anew."""
    eval_frame.set_code_exec_strategy(_SEQUENTIAL, _OFFERED)


def _skip_next_rewind() -> None:
    """Dynamo is about to put back the state that `random` had before, and other threads would draw theirs again."""
    with _rewinds_lock:
        _threads_to_rewind.add(threading.get_ident())
        random.setstate = _set_state_unless_rewinding


def _set_state_unless_rewinding(state: Any) -> None:
    with _rewinds_lock:
        is_rewind = threading.get_ident() in _threads_to_rewind
        _threads_to_rewind.discard(threading.get_ident())
        if not _threads_to_rewind:
            random.setstate = _set_state
    if not is_rewind:
        _set_state(state)


def frame_callback(on_frame: Callable[[Frame], Any], is_alive: Callable[[], object]) -> Any:
    """For `set_frame_callback`. `on_frame` gets each frame that no accepted trace serves."""
    return _Callback(_Converter(on_frame, _Backend(is_alive)), Hooks())


def always_trace(code: CodeType) -> None:
    """Dynamo passes over a function whose tensors it does not see at a glance."""
    convert_frame.always_optimize_code_objects[code] = True


def forget_if_abandoned(code: CodeType) -> None:
    """Drop Dynamo's versions of `code`, if all are of callbacks that are no longer alive."""
    backends = [entry.backend for entry in eval_frame._debug_get_cache_entry_list(code)]
    if backends and all(isinstance(backend, _Backend) and not backend.is_alive() for backend in backends):
        eval_frame.reset_code(code)
