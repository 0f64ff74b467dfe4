"""Rewrites projections to read narrow weights, and to narrow their activations."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from compiler.ir.graph import Graph, Node
from compiler.ir.narrow_ops import NARROW, SCALED_MM, UNPACK_INT4
from compiler.ir.options import Switches
from compiler.narrow.formats import Format
from compiler.narrow.layers import BMM, matrix_of, unviewed
from compiler.narrow.weights import TINY
from compiler.passes.builder import Builder
from compiler.passes.gemm import as_one_gemm

_NEVER_GROW = ("aten.gelu.default", "aten.relu.default", "aten.silu.default")
_COPIES = ("aten.clone.default", "aten.alias.default", "aten.detach.default")
_ROUNDING_ROOM = 1.2  # Each operand of the product may have been rounded up by a sixteenth.
_NORM = "aten.linalg_vector_norm.default"


class Narrowed(NamedTuple):
    """A projection's format, and the inputs that hold its `NarrowWeight`."""

    format: Format
    codes: Node
    scales: Node
    longest_row: Node


def narrowed(graph: Graph, projections: Mapping[Node, Narrowed], inputs: Sequence[Node]) -> Graph:
    """`inputs` are all those of the new graph."""
    rewrites = {node: functools.partial(_project, projections, node) for node in projections}
    return Builder("", Switches(), {}).rebuild(Graph(list(inputs), graph.nodes, graph.outputs), rewrites)


def bounding_projection(node: Node, formats: Mapping[Node, Format]) -> Node | None:
    """The projection before this one, where only an activation lies between that makes no value larger.

    Then Cauchy-Schwarz bounds each row before it is computed, and that GEMM's epilogue can narrow it. A loose scale
    costs float8 nothing, since its exponent takes up the slack.
    """
    activation = _uncopied(node.operands[-2])
    if formats[node].weights != "float8" or activation.op not in _NEVER_GROW:
        return None
    earlier = _uncopied(activation.source)
    return earlier if formats.get(earlier) == formats[node] else None


def _uncopied(node: Node) -> Node:
    while (node := unviewed(node)).op in _COPIES:
        node = node.source
    return node


def _project(projections: Mapping[Node, Narrowed], old: Node, build: Builder, node: Node) -> Node:
    if node.op == BMM:
        flat = as_one_gemm(build, node, matrix_of(node))
        return build.reshape(_project(projections, old, build, flat), node.shape)
    (format, codes, scales, _), (*bias, left, right) = projections[old], node.operands
    if not format.narrows_activations:
        wide = _widened(build, projections[old], right)
        return build.add(replace(node, args=node.args | {"mat2": build.permute(wide, (1, 0))}))
    source, formats = unviewed(left), {each: found.format for each, found in projections.items()}
    if earlier := bounding_projection(old, formats):
        largest = build.reshape(_bound(build, earlier, projections[earlier]), (*source.shape[:-1], 1))
    else:
        largest = _row_norms(build, source, torch.inf)
    row_scales = build.binary("mul", largest, 1 / format.largest)
    row_scales = build.make("aten.clamp_min.default", largest.shape, torch.float32, row_scales, TINY)
    factors = build.make("aten.reciprocal.default", largest.shape, torch.float32, row_scales)
    rows = build.make(NARROW, source.shape, format.dtype, self=source, factors=factors, dtype=format.dtype)
    operands = {"bias": bias[0] if bias else None, "column_scales": scales}
    operands |= {"row_scales": build.reshape(row_scales, (node.shape[0], 1)), "self": build.reshape(rows, left.shape)}
    return build.make(
        SCALED_MM, node.shape, node.dtype, **operands, mat2=build.permute(codes, (1, 0)), dtype=node.dtype
    )


def _widened(build: Builder, weight: Narrowed, right: Node) -> Node:
    shape, dtype = right.shape[::-1], right.dtype
    if weight.format.bits == 4:
        return build.make(UNPACK_INT4, shape, dtype, words=weight.codes, scales=weight.scales, dtype=dtype)
    scales = build.reshape(weight.scales, (shape[0], 1))
    return _cast(build, build.binary("mul", _cast(build, weight.codes, torch.float32), scales), dtype)


def _cast(build: Builder, node: Node, dtype: torch.dtype) -> Node:
    """In ATen's spelling, which a saved model may hold."""
    return node if node.dtype == dtype else build.make("aten._to_copy.default", node.shape, dtype, node, dtype=dtype)


def _row_norms(build: Builder, rows: Node, order: float) -> Node:
    wide = _cast(build, rows, torch.float32)
    return build.make(_NORM, (*rows.shape[:-1], 1), torch.float32, wide, order, [len(rows.shape) - 1], True)


def _bound(build: Builder, projection: Node, weight: Narrowed) -> Node:
    *bias, left, _ = map(build.rebuilt, projection.operands)
    bound = build.binary("mul", _row_norms(build, unviewed(left), 2), weight.longest_row)
    for each in bias:
        bound = build.binary("add", bound, _row_norms(build, each, torch.inf))
    return build.binary("mul", bound, _ROUNDING_ROOM)
