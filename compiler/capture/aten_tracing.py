"""From a graph of torch calls to a functional ATen graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.traceback import preserve_node_meta

from compiler.capture.decompositions import decompositions, keeping_ops_whole, training_decompositions
from compiler.capture.deferred_attention import deferring_attention
from compiler.capture.fused_layers import SPELLED_OUT
from compiler.capture.repeats import lower_repeats
from compiler.capture.shape_env_private import oblivious_op
from compiler.capture.tracing_private import Functionalized, Joint, SymbolicInputs, functionalize, trace_joint
from compiler.capture.writing_ops import call_twin, objection, writing_overload
from compiler.support.errors import UnsupportedGraphError, summarize
from compiler.support.lock import compile_lock
from compiler.support.quiet import silently

LIBRARY_OPS: dict[str, Callable[..., Any]] = {}
"""Other libraries' custom ops by name, each with what stands for it in inference. `frontend/libraries/` fills it."""


class _SpellingOut(fx.Interpreter):
    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled() and (stand_in := LIBRARY_OPS.get(str(target).removesuffix(".default"))):
            return stand_in(*args, **kwargs)
        if op := writing_overload(target):
            return (
                target(*args, **kwargs)
                if objection(target, args, kwargs, torch.is_grad_enabled())
                else call_twin(op, args, kwargs)
            )
        with oblivious_op(target):
            return SPELLED_OUT.get(target, target)(*args, **kwargs)


class _Interpreted(nn.Module):
    """Runs a graph node by node, which hands each node's source line on to the ops that it becomes."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self._run = _SpellingOut(graph).run

    def forward(self, *tensors: Tensor) -> Any:
        with preserve_node_meta():
            return self._run(*tensors)


def lower(graph: fx.GraphModule, tensors: Sequence[Any], symbolic: SymbolicInputs | None = None) -> Functionalized:
    """Trace under the caller's autocast state."""
    with _tracing(tensors, symbolic), torch.no_grad():
        copied = None if symbolic else lower_repeats(graph, tensors, _lower_parts)
        return copied or functionalize(_Interpreted(graph), tensors, decompositions(), symbolic)


def _lower_parts(graph: fx.GraphModule, tensors: Sequence[Tensor]) -> Functionalized:
    return functionalize(_Interpreted(graph), tensors, decompositions(), keeps_offsets=True)


def lower_with_backward(
    graph: fx.GraphModule, tensors: Sequence[Any], symbolic: SymbolicInputs | None = None
) -> Joint | None:
    """None if no gradient flows through the graph."""
    with _tracing(tensors, symbolic), torch.enable_grad():
        return trace_joint(_Interpreted(graph), tensors, training_decompositions(), symbolic)


@contextmanager
def _tracing(tensors: Sequence[Any], symbolic: SymbolicInputs | None) -> Iterator[None]:
    for tensor in tensors:
        if problem := _objection(tensor):
            raise UnsupportedGraphError(f"it reads {problem}")
    try:
        with compile_lock, silently(), keeping_ops_whole(), deferring_attention() if symbolic else nullcontext():
            yield
    except UnsupportedGraphError:
        raise
    except Exception as error:
        raise UnsupportedGraphError(f"it could not be traced to ATen ops: {summarize(error)}") from error


def _objection(tensor: Any) -> str | None:
    if type(tensor) not in (Tensor, nn.Parameter):
        return f"a {type(tensor).__name__}, which is not a plain tensor"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or quantized tensor"
    if tensor.is_conj() or tensor.is_neg():
        return "a lazily conjugated tensor"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"a tensor on the {tensor.device.type} device, and nbtune compiles for CUDA and the CPU only"
    return None
