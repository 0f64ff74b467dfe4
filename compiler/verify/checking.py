"""Checks kernels and whole plans against ATen."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from compiler.ir.aten import is_view, run_graph
from compiler.ir.graph import Graph
from compiler.ir.layout import allocate
from compiler.ir.narrow_ops import NARROW, SCALED_MM
from compiler.lowering.ops.table import kind_of
from compiler.runtime.launch import Kernel
from compiler.support.draws import private_draws
from compiler.support.errors import KernelError, UnsuitableError
from compiler.support.memory import release_cached_memory
from compiler.verify.accuracy import judge, reference_dtype
from compiler.verify.orders import orders_match
from compiler.verify.reference import Upcasting

_ROUNDING_EPSILONS = 16  # In float32, a miss this small comes from the order of additions, not from a fault.
_TF32_EPSILON = 2.0**-10
# With `precision`: tensor cores sum float8 in about 14 bits, and any rounding tips some activations to the next code.
_CODES_EPSILON = 2.0**-7
_LARGE_TENSOR = 1 << 24  # Elements.
_POISON = 93  # An unlikely integer that fits every type.


class Expectation:
    """What a graph gives in eager and in higher precision."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], device: torch.device, tf32: bool) -> None:
        precision = _reference_precision(graph)
        is_large = any(node.type.numel >= _LARGE_TENSOR for node in graph.nodes if node.is_tensor)
        with _on_fresh_memory(device, is_large), private_draws(), Upcasting(precision):
            self._reference = run_graph(graph, inputs)
        with _on_fresh_memory(device, is_large), private_draws():
            self._eager = run_graph(graph, inputs)
        floats = [torch.finfo(dtype) for dtype in _dtypes_in(graph) if dtype.is_floating_point]
        self._rounding = max([0.0, *(info.eps * (_ROUNDING_EPSILONS if info.bits > 16 else 4) for info in floats)])
        has_codes = any(node.op in (NARROW, SCALED_MM) for node in graph.nodes)
        self._allowed = _CODES_EPSILON if has_codes else _TF32_EPSILON * tf32
        self._orders_match = orders_match(graph, device)

    def check(self, outputs: Sequence[Tensor], alone: bool = True) -> None:
        """A kernel `alone` may use the TF32 that the flags allow even if the library did not: whether that
        shows in the answer is decided for the plan as a whole."""
        if not self._orders_match:
            raise UnsuitableError("it would order ties or NaN otherwise than torch does here")
        verdict = judge(outputs, self._eager, self._reference)
        if not verdict.right and not (alone and verdict.error < self._allowed):
            is_rounding = verdict.error <= self._rounding + 8 * (verdict.eager_error + self._allowed)
            raise (UnsuitableError if is_rounding else KernelError)(verdict.problem)


def _dtypes_in(graph: Graph) -> list[torch.dtype]:
    return [node.dtype for node in (*graph.inputs, *graph.nodes) if node.is_tensor]


def _reference_precision(graph: Graph) -> torch.dtype:
    """Wider than whatever the graph computes in, or the graph would be its own reference."""
    only_reduces = {kind_of(node) for node in graph.nodes} - {"view", "map", "pointwise"} == {"reduction"}
    if only_reduces and any(output.dtype == torch.float32 for output in graph.outputs):
        return torch.float64  # As for a norm's float32 statistics beside its 16-bit result.
    computed = [node.dtype for node in graph.nodes if node.is_tensor and not is_view(node)]  # Not what it only reads.
    return reference_dtype(computed or _dtypes_in(graph))


@contextlib.contextmanager
def _on_fresh_memory(device: torch.device, needed: bool) -> Iterator[None]:
    """Blocks cached at one precision fit nothing at another, and would only add up."""
    if needed:
        release_cached_memory(device)
    yield
    if needed:
        release_cached_memory(device)


def run_poisoned(kernel: Kernel, inputs: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """Outputs start as NaN or its like, so that an element that is never written cannot pass."""
    if kernel.allocates:
        return kernel(inputs)
    outputs = [allocate(tensor, device) for tensor in kernel.spec.outputs]
    for output in outputs:
        output.fill_(torch.nan if output.is_floating_point() else 1 if output.dtype == torch.bool else _POISON)
    return kernel(inputs, outputs)
