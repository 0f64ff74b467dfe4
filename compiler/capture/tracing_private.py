"""The private names of Dynamo and AOTAutograd. They are slow to import, so `torch_private` leaves them out."""

from __future__ import annotations

import contextlib
import dataclasses
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._C._dynamo import eval_frame as _eval_frame
from torch._dynamo import callback as _callback
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._functorch import config as _aot_config
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors, aot_module_simplified
from torch._guards import TracingContext, tracing
from torch._higher_order_ops import effects as _effects
from torch._higher_order_ops.out_dtype import out_dtype
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from compiler.capture.shape_env_private import Environment, size_oblivious
from compiler.ir.graph import TensorType
from compiler.ir.layout import is_dense
from compiler.ir.sizes import Size
from compiler.support.draws import named_arguments, op_draws
from compiler.support.errors import UnsupportedGraphError

Run = Callable[[Sequence[torch.Tensor]], Sequence[Any]]

_RESIZING_GRADIENTS = [
    getattr(torch.ops.aten, name).default
    for name in [
        *(f"{kind}{rank}d_backward" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
        *(f"upsample_{kind}_backward" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    ]
]

OUT_DTYPE: Any = out_dtype
"""Runs an op with a wider result than its operands."""
LOG_USAGE: Any = torch._C._log_api_usage_once
"""Dynamo puts it in the graph where a module is made."""
set_frame_callback: Callable[[Any], Any] = _eval_frame.set_eval_frame
"""Turns Dynamo on for this thread, or off with None. Returns the callback that was set before."""

# Torch 2.11 would drop it as unused, and with it the error for a matrix that cannot be factorized.
fx.node.has_side_effect(torch.ops.aten._linalg_check_errors.default)


def never_traced(function: Callable[..., Any]) -> Any:
    """For what autograd calls back, perhaps from code that Dynamo watches. Its callees are passed over too."""
    _eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


on_compile_end = _callback.on_compile_end
"""Registers a function for when `torch.compile` has compiled a frame and not yet run it."""


@contextlib.contextmanager
def sparing_generators() -> Iterator[None]:
    """The tracers draw nothing, yet end by rewinding the generators. Other threads would draw their numbers again."""
    thread = threading.get_ident()

    def for_other_threads(restore: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: None if threading.get_ident() == thread else restore(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, name in ((random, "setstate"), (torch.random, "set_rng_state"), (torch.cuda, "set_rng_state")):
            stack.enter_context(mock.patch.object(owner, name, for_other_threads(getattr(owner, name))))
        yield


@dataclasses.dataclass(frozen=True)
class Functionalized:
    graph: fx.GraphModule
    call: Callable[[Sequence[torch.Tensor], Run], Sequence[Any]]
    """Takes the original inputs and what runs in the graph's place. It restores what aliased what."""
    mutated: list[int]


@dataclasses.dataclass(frozen=True)
class SymbolicInputs:
    types: Sequence[Any]
    """For each input a `TensorType` or a number, with `Size`s."""
    environment: Environment


def functionalize(
    module: torch.nn.Module,
    tensors: Sequence[torch.Tensor],
    decompositions: dict[Any, Any],
    symbolic: SymbolicInputs | None = None,
    keeps_offsets: bool = False,
) -> Functionalized:
    """Trace `module` with AOTAutograd, as if no inputs overlapped."""
    seen: list[tuple[Any, Any]] = []
    trace: Any = aot_module_simplified
    current = threading.local()

    def run_boxed(inputs: list[torch.Tensor]) -> Sequence[Any]:
        return current.run(inputs)

    def call_wrapped(inputs: Sequence[torch.Tensor], run: Run) -> Sequence[Any]:
        current.run = run
        try:
            return call(*inputs)
        finally:
            del current.run

    def keep(graph: fx.GraphModule, inputs: Any) -> Any:
        seen.append((graph, TracingContext.get().fw_metadata))
        return run_boxed

    run_boxed._boxed_call = True  # type: ignore[attr-defined]
    with _fake_inputs(tensors, symbolic) as fakes:
        for place, tensor in enumerate(tensors if keeps_offsets else ()):
            if offset := tensor.storage_offset():
                memory = fakes[place].new_empty(offset + TensorType.of(tensor).extent)
                fakes[place] = memory.as_strided(tensor.shape, tensor.stride(), offset).detach()
        call = trace(module, fakes, keep, decompositions=decompositions, keep_inference_input_mutations=True)
    graph, facts = seen.pop()
    mutated = [index for index, info in enumerate(facts.input_info) if info.mutates_data or info.mutates_metadata]
    is_direct = (
        not mutated
        and all(info.output_type.name in ("non_alias", "unsafe_view_alias") for info in facts.output_info)
        and len(graph.graph.output_node().args[0]) == len(facts.output_info)
        and facts.grad_enabled_mutation is None
    )
    return Functionalized(graph, (lambda inputs, run: run(inputs)) if is_direct else call_wrapped, mutated)


def fakes_like(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """As `functionalize` sees them: each at the start of a storage of its own."""
    mode = FakeTensorMode()
    return [
        FakeTensor(mode, torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta"), each.device)
        for each in tensors
    ]


def is_unwritten_fake(value: Any) -> bool:
    """Whether one of Dynamo's values is a plain tensor that no op wrote to."""
    if type(value) is not FakeTensor or value.layout != torch.strided:
        return False
    return value.is_inference() or not value._version


def lazy_module(root: torch.nn.Module, graph: fx.Graph) -> fx.GraphModule:
    """Its Python is generated only if it is called."""
    return _LazyGraphModule(root, graph)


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
    module: torch.nn.Module,
    tensors: Sequence[torch.Tensor],
    decompositions: dict[Any, Any],
    symbolic: SymbolicInputs | None = None,
) -> Joint | None:
    """None if nothing that `module` returns or writes to needs a gradient."""
    with contextlib.ExitStack() as stack:
        fakes = stack.enter_context(_fake_inputs(tensors, symbolic, differentiable=True))
        for op in _RESIZING_GRADIENTS if symbolic else ():
            stack.enter_context(_with_sized_meta(op))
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
def _fake_inputs(
    tensors: Sequence[torch.Tensor], symbolic: SymbolicInputs | None, differentiable: bool = False
) -> Iterator[list[Any]]:
    def fake(tensor: torch.Tensor, wanted: Any) -> Any:
        number = symbolic.environment.number if symbolic else lambda size: size
        if not isinstance(wanted, TensorType):
            return number(wanted) if type(wanted) is Size else float(wanted)  # Of an int, torch would make a symbol.
        return torch.empty_strided(
            number(wanted.shape), number(wanted.strides), dtype=tensor.dtype, device=tensor.device
        )

    shape_env = symbolic.environment.shape_env if symbolic else ShapeEnv()
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=shape_env, static_shapes=True)
    sizing = size_oblivious if symbolic else contextlib.nullcontext
    with mode, sizing():
        fakes = list(map(fake, tensors, symbolic.types if symbolic else map(TensorType.of, tensors)))
        for place, tensor in enumerate(tensors):
            if differentiable and tensor.requires_grad:
                leaf = fakes[place].requires_grad_()
                may_be_written = not tensor.is_leaf and is_dense(TensorType.of(tensor))
                fakes[place] = leaf.clone() if may_be_written else leaf
    with tracing(TracingContext(mode)), sparing_generators(), _keeping_plain_ops(), _keeping_draws(), sizing():
        yield fakes


@contextlib.contextmanager
def _with_sized_meta(op: Any) -> Iterator[None]:
    """For the gradient of a resizing. Most have a meta kernel only in C++, which takes no symbolic sizes."""

    def meta(gradient: torch.Tensor, output_size: Any, input_size: Any, *options: Any, **named: Any) -> torch.Tensor:
        return gradient.new_empty(input_size)

    key = torch._C.DispatchKey.Meta
    try:
        with mock.patch.dict(op.py_kernels, {key: op.py_kernels.get(key, meta)}):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


@contextlib.contextmanager
def _keeping_plain_ops() -> Iterator[None]:
    """Torch would make higher-order ops of a factorization's check for errors, and of a custom op's Triton kernels."""
    thread, has_effects = threading.get_ident(), _effects.has_effects

    def needs_token(op: Any) -> bool:
        is_check = op is torch.ops.aten._linalg_check_errors.default and threading.get_ident() == thread
        return not is_check and has_effects(op)

    with mock.patch.object(_effects, "has_effects", needs_token), _aot_config.patch(decompose_custom_triton_ops=False):
        yield


def _keeping_draws() -> contextlib.AbstractContextManager[Any]:
    """Torch would drop a draw that nothing reads, and all later numbers would then differ from eager's."""
    thread, is_impure = threading.get_ident(), fx.Node.is_impure

    def is_kept(node: fx.Node, impure_random: bool = True) -> bool:
        op = node.target
        is_ours = isinstance(op, torch._ops.OpOverload) and threading.get_ident() == thread
        return is_impure(node, impure_random) or (is_ours and op_draws(op, named_arguments(op, node.args, node.kwargs)))

    return mock.patch.object(fx.Node, "is_impure", is_kept)
