"""The private names of Dynamo and AOTAutograd. They are slow to import, so `torch_private` leaves them out."""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._C._dynamo import eval_frame as _eval_frame
from torch._dynamo import callback as _callback
from torch._dynamo import config as _config
from torch._dynamo import convert_frame as _convert_frame
from torch._dynamo import utils as _utils
from torch._dynamo.exc import InternalTorchDynamoError
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._functorch import config as _aot_config
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors, aot_module_simplified
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from compiler.capture.lock import compile_lock_if_free
from compiler.capture.quiet import quietly
from compiler.errors import UnsupportedGraphError, summarize
from compiler.graph import TensorType
from compiler.layout import is_dense

set_frame_callback: Callable[[Any], Any] = _eval_frame.set_eval_frame
"""Turns Dynamo on for this thread, or off with None. Returns the callback that was set before."""

on_compile_end = _callback.on_compile_end
"""Registers a function for when `torch.compile` has compiled a frame and not yet run it."""

_SETTINGS = {
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": False,
    "specialize_int": True,
    "specialize_float": True,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "skip_nnmodule_hook_guards": False,
    "record_runtime_overhead": False,
    # These limits count every model that ever shared a function. The caller keeps its own count.
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
}
_SKIP_THIS_CALL = ConvertFrameReturn(apply_to_code=False)
_SKIP_WITH_CALLEES = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)


@dataclasses.dataclass(frozen=True)
class GraphBreak:
    message: str
    stack: Sequence[traceback.FrameSummary]
    is_crash: bool = False
    """The message is that of a fault inside Dynamo, and not about the model."""


class FrameCompiler:
    """Dynamo for one backend. Its settings apply only while it compiles, so they cost a call nothing."""

    def __init__(
        self,
        backend: Callable[[fx.GraphModule, list[Any]], Callable[..., Any]],
        admit: Callable[[CodeType], bool],
        on_break: Callable[[GraphBreak], None],
    ) -> None:
        self._admit, self._on_break = admit, on_break
        self._torchdynamo_orig_backend = _convert_frame.convert_frame_assert(backend, one_graph=False)
        # Dynamo would skip these for good, and so hide their graph breaks from the next model.
        self._skipped: set[CodeType] = set()

    def callback(self) -> Any:
        return _convert_frame.catch_errors_wrapper(self, Hooks())

    def __call__(self, frame: Any, cache_entry: Any, hooks: Any, frame_state: Any, skip: int = 0) -> Any:
        if frame.f_code in self._skipped:
            return _SKIP_THIS_CALL
        with compile_lock_if_free() as is_held:  # If not, a later call compiles.
            return self._compile(frame, cache_entry, hooks, frame_state, skip + 1) if is_held else _SKIP_WITH_CALLEES

    def _compile(self, frame: Any, cache_entry: Any, hooks: Any, frame_state: Any, skip: int) -> Any:
        code = frame.f_code
        if not self._admit(code):
            return _SKIP_WITH_CALLEES
        known = len(_utils.graph_break_reasons)
        breaks, result = [], _SKIP_THIS_CALL
        try:
            with _config.patch(_SETTINGS), quietly():
                result = self._torchdynamo_orig_backend(frame, cache_entry, hooks, frame_state, skip=skip + 1)
        except Exception as error:  # If the fault is the model's, running the frame eagerly raises it again.
            start = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
            stack = getattr(error, "real_stack", None) or [start]
            if isinstance(error, AssertionError | IndexError):  # Dynamo wraps all its faults but these.
                breaks.append(GraphBreak(summarize(error), stack, is_crash=True))
            else:
                breaks.append(GraphBreak(str(error), stack, isinstance(error, InternalTorchDynamoError)))
        breaks += [GraphBreak(found.reason, found.user_stack) for found in _utils.graph_break_reasons[known:]]
        del _utils.graph_break_reasons[known:]
        for found in breaks:
            self._on_break(found)
        if breaks and result.guarded_code is None:
            self._skipped.add(code)
            return _SKIP_THIS_CALL
        return result


def always_trace(code: CodeType) -> None:
    """Dynamo passes over a function whose tensors it does not see at a glance."""
    _convert_frame.always_optimize_code_objects[code] = True


def cached_backends(code: CodeType) -> list[Any]:
    """The backend of each version that Dynamo holds of `code`."""
    return [entry.backend for entry in _eval_frame._debug_get_cache_entry_list(code)]


def forget_code(code: CodeType) -> None:
    _eval_frame.reset_code(code)


@dataclasses.dataclass(frozen=True)
class Functionalized:
    graph: fx.GraphModule
    call: Callable[..., Sequence[Any]]
    """Takes the original inputs, runs the graph, and restores what aliased what."""
    is_direct: bool
    """Whether `call` adds nothing to running the graph."""
    mutated: list[int]


def functionalize(
    module: torch.nn.Module,
    tensors: Sequence[torch.Tensor],
    decompositions: dict[Any, Any],
    run: Callable[[list[torch.Tensor]], Sequence[Any]],
) -> Functionalized:
    """Trace `module` with AOTAutograd, as if no inputs overlapped. `run` stands in for the graph."""
    seen: list[tuple[Any, Any]] = []
    trace: Any = aot_module_simplified

    def run_boxed(inputs: list[torch.Tensor]) -> Sequence[Any]:
        return run(inputs)

    def keep(graph: fx.GraphModule, inputs: Any) -> Any:
        seen.append((graph, TracingContext.get().fw_metadata))
        return run_boxed

    run_boxed._boxed_call = True  # type: ignore[attr-defined]
    with _fake_inputs(tensors) as fakes:
        call = trace(module, fakes, keep, decompositions=decompositions, keep_inference_input_mutations=True)
    graph, facts = seen.pop()
    mutated = [index for index, info in enumerate(facts.input_info) if info.mutates_data or info.mutates_metadata]
    is_direct = (
        not mutated
        and all(info.output_type.name in ("non_alias", "unsafe_view_alias") for info in facts.output_info)
        and len(graph.graph.output_node().args[0]) == len(facts.output_info)
        and facts.grad_enabled_mutation is None
    )
    return Functionalized(graph, call, is_direct, mutated)


@dataclasses.dataclass(frozen=True)
class Joint:
    """A forward and a backward pass in one graph.

    It takes the inputs, then a gradient for each of `differentiable`. It returns the new values of the `updated`
    inputs, the `count` results, the tensors that results are views of, and then a gradient or None for each input.
    """

    graph: fx.GraphModule
    updated: list[int]
    """Inputs that are written to where autograd must see it. The graph itself writes to the others."""
    count: int
    views: dict[int, tuple[bool, int, bool]]
    """For an output that is a view: whether of an input, its base's position, and whether gradients flow through."""
    differentiable: list[int]
    mutated: list[int]


def trace_joint(
    module: torch.nn.Module, tensors: Sequence[torch.Tensor], decompositions: dict[Any, Any]
) -> Joint | None:
    """None if nothing that `module` returns or writes to needs a gradient."""
    with contextlib.ExitStack() as stack:
        fakes = stack.enter_context(_fake_inputs(tensors, differentiable=True))
        stack.enter_context(_aot_config.patch(backward_pass_autocast="off"))
        traced = aot_export_joint_with_descriptors(
            stack, module, tuple(fakes), decompositions=decompositions, keep_inference_input_mutations=True
        )
    graph = traced.graph_module
    facts: Any = traced._aot_state.fw_metadata
    updated = list(facts.mutated_inp_runtime_indices)
    tangents = [node.meta["desc"].output for node in graph.graph.find_nodes(op="placeholder")[len(tensors) :]]
    if not tangents and not any(info.requires_grad for info in facts.output_info):
        return None
    if not tangents:
        raise UnsupportedGraphError("it only takes views of tensors that need gradients")
    if any(info.mutates_metadata for info in facts.input_info):
        raise UnsupportedGraphError("it changes an input's shape in place")
    if any(node.meta.get("partitioner_tag") == "must_be_in_backward" for node in graph.graph.nodes):
        raise UnsupportedGraphError("its backward pass writes to a tensor")
    first, count, views = len(updated), len(facts.output_info), {}
    for place, info in enumerate(facts.output_info, first):
        kind, flows = info.output_type.name, getattr(info, "requires_grad_for_backward", info.requires_grad)
        if kind in ("alias_of_input", "is_input"):
            views[place] = (True, info.base_idx, flows)
        elif kind.startswith("alias_of_intermediate"):
            views[place] = (False, first + info.base_idx + (0 if kind.endswith("user_output") else count), flows)
    outputs = graph.graph.output_node().meta["desc"]
    mutated = [index for index, info in enumerate(facts.input_info) if info.mutates_data]
    return Joint(graph, updated, count, views, [outputs.index(tangent) for tangent in tangents], mutated)


@contextlib.contextmanager
def _fake_inputs(tensors: Sequence[torch.Tensor], differentiable: bool = False) -> Iterator[list[torch.Tensor]]:
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    with mode:
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in tensors]
        for place, tensor in enumerate(tensors):
            if differentiable and tensor.requires_grad:
                leaf = fakes[place].requires_grad_()
                may_be_written = not tensor.is_leaf and is_dense(TensorType.of(tensor))
                fakes[place] = leaf.clone() if may_be_written else leaf
    with tracing(TracingContext(mode)):
        yield fakes


def choose_traced_frames(choose: Callable[[Sequence[traceback.FrameSummary]], list[traceback.FrameSummary]]) -> None:
    """For the rest of the running export, which would keep only the frames of functions named `forward`."""
    if mode := get_proxy_mode():
        tracer: Any = mode.tracer
        tracer._filter_traceback_frames = lambda stack: traceback.StackSummary.from_list(choose(stack))
