"""Finds the linear layers of a captured graph."""

from __future__ import annotations

import math
from collections.abc import Container, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from compiler.ir.aten import is_view
from compiler.ir.graph import Graph, Node
from compiler.ir.narrow_ops import GROUP
from compiler.lowering.ops.table import PROJECTIONS
from compiler.lowering.value import HALVES
from compiler.narrow.formats import Format
from compiler.passes.narrow_weights import MOST_ROWS

RESHAPES = ("aten.view.default", "aten._unsafe_view.default", "aten.reshape.default")
BMM = "aten.bmm.default"
_CAST, _TRANSPOSE, _EXPAND = "aten._to_copy.default", "aten.t.default", "aten.expand.default"
_LEAST_SIZE = 16
_AFTER_NORM, _MOST_AFTER_NORM = ("getitem", _CAST, "aten.mul.Tensor", "aten.add.Tensor"), 8


@dataclass(frozen=True)
class Projection:
    node: Node
    place: int
    """Its weight's position among the graph's inputs."""
    is_transposed: bool
    """Whether the GEMM reads the weight's transpose, as `nn.Linear`'s does."""

    def matrix(self, weight: Tensor) -> Tensor:
        """With one row for each output."""
        return weight.detach() if self.is_transposed else weight.detach().t()


@dataclass(frozen=True, eq=False)
class Layer:
    """Projections of one input, such as queries, keys and values. They take one format, so that they can merge."""

    projections: tuple[Projection, ...]

    @property
    def name(self) -> str:
        origins = (each.node.origin for each in self.projections)
        return ", ".join(dict.fromkeys(each.module or str(each) or "?" for each in origins))

    @property
    def rows(self) -> int:
        return math.prod(self.projections[0].node.shape[:-1])

    @property
    def depth(self) -> int:
        return self.projections[0].node.operands[-1].shape[-2]

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(each.node.shape[-1] for each in self.projections)

    @property
    def dtype(self) -> torch.dtype:
        return self.projections[0].node.dtype

    def nbytes(self, format: Format | None) -> int:
        return self.depth * sum(self.widths) * (format.bits if format else 8 * self.dtype.itemsize) // 8

    def can_take(self, format: Format) -> bool:
        if format.narrows_activations:  # Few rows are bound by the weight's bytes, so they would gain nothing by it.
            return self.rows > MOST_ROWS and all(size % 16 == 0 for size in (self.depth, *self.widths))
        return format.bits == 8 or self.depth % GROUP == 0


def find_layers(graph: Graph, weights: Container[int]) -> list[Layer]:
    """`weights` are the positions of the inputs that may be narrowed."""
    places = {node: place for place, node in enumerate(graph.inputs)}
    siblings: dict[Hashable, list[Projection]] = {}
    for node in (node for node in graph.nodes if _is_plain_projection(node)):
        weight, is_transposed = matrix_of(node), False
        while weight.op in (_TRANSPOSE, _CAST):
            weight, is_transposed = weight.source, is_transposed != (weight.op == _TRANSPOSE)
        is_float = weight.is_tensor and weight.dtype in (*HALVES, torch.float32)
        if places.get(weight) in weights and is_float and weight.type.device == node.type.device:
            source = unviewed(node.operands[-2])
            key = source.source if source.op == _CAST else source, node.dtype, node.operands[-2].shape
            siblings.setdefault(key, []).append(Projection(node, places[weight], is_transposed))
    return [Layer(tuple(each)) for each in siblings.values()]


def matrix_of(projection: Node) -> Node:
    """Where its input's rows lie apart, as a slice's do, torch broadcasts a linear layer's weight over a batch."""
    right = projection.operands[-1]
    while len(right.shape) > 2 and right.op in (*RESHAPES, _EXPAND) and right.source.shape[-2:] == right.shape[-2:]:
        right = right.source
    return right


def _is_plain_projection(node: Node) -> bool:
    if node.op not in (*PROJECTIONS, BMM) or node.dtype not in (*HALVES, torch.float32) or 0 in node.shape:
        return False
    if node.op == BMM and (len(matrix_of(node).shape) != 2 or any(type(size) is not int for size in node.shape)):
        return False
    if not all(type(size) is int and size >= _LEAST_SIZE for size in node.operands[-1].shape[-2:]):
        return False
    return len(node.operands) == 2 or (
        node.args["beta"] == node.args["alpha"] == 1 and node.source.shape == node.shape[1:]
    )


def unviewed(rows: Node) -> Node:
    """Before its rows were flattened for the GEMM."""
    while rows.op in RESHAPES and rows.source.shape[-1:] == rows.shape[-1:]:
        rows = rows.source
    return rows


def follows_norm(layer: Layer) -> bool:
    """Whether a kernel that reduces rows makes its input, and so can narrow that too."""
    front = [layer.projections[0].node.operands[-2]]
    for _ in range(_MOST_AFTER_NORM):
        if any("norm" in node.op or "rsqrt" in node.op for node in front):
            return True
        entered = (node for node in front if node.op != "input" and (node.op in _AFTER_NORM or is_view(node)))
        front = [operand for node in entered for operand in node.operands]
    return False
