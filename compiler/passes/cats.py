"""Joins merged projections whole where each of their parts is joined, as Q, K and V are in a joint attention.

A GEMM can write all of its result into a slice of one buffer, but not each third of it into another.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from compiler.ir.graph import Graph, Node
from compiler.ir.layout import SECTOR, dense_strides
from compiler.ir.narrow_ops import SCALED_MM
from compiler.ir.options import Switches
from compiler.lowering.epilogue_index import axes_of, symbolic_position
from compiler.lowering.index import flatten
from compiler.lowering.ops.table import LOWERINGS, PROJECTIONS, kind_of, refusal
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.phases import RUN, phases_of


class _Part(NamedTuple):
    """A piece of a cat, as a strided view of a GEMM's result once that is joined with the others."""

    shape: tuple[int, int, int]
    """The result's, with the dimension that is joined in the middle."""
    strides: tuple[int, ...]
    offset: int


def join_projections(graph: Graph, device: str, switches: Switches) -> dict[Node, Rewrite]:
    cats = [node for node in graph.nodes if node.op == "aten.cat.default" and not refusal(node, device)]
    phase = phases_of(graph) if cats else {}
    siblings: dict[tuple[tuple[Node, tuple[int, ...]], ...], dict[Node, _Part]] = defaultdict(dict)
    for cat in cats:
        found = [_part_of(piece, cat) for piece in cat.operands]
        parts = [each for each in found if each and phase[each[0]] == RUN and not refusal(each[0], device)]
        views = {(part.shape[::2], part.strides, part.offset) for _, part in parts}
        if len(parts) == len(found) and len(views) == 1:
            siblings[tuple((gemm, part.shape) for gemm, part in parts)][cat] = parts[0][1]
    rewrites: dict[Node, Rewrite] = {}
    for gemms, members in siblings.items():
        is_covered = sum(cat.type.numel for cat in members) == sum(gemm.type.numel for gemm, _ in gemms)
        if len(members) > 1 and is_covered and switches.use("cat_in_place"):
            rewrites |= {cat: _view_of_joined(gemms, part) for cat, part in members.items()}
    return rewrites


def _part_of(piece: Node, cat: Node) -> tuple[Node, _Part] | None:
    gemm, position = piece, symbolic_position(piece.shape)
    while kind_of(gemm) == "view" and (pull := LOWERINGS[gemm.op].pull):
        gemm, position = gemm.source, pull(gemm, position)
    if gemm.op not in (*PROJECTIONS, SCALED_MM) or gemm.shape[1] * gemm.dtype.itemsize % SECTOR:
        return None
    address, dim = flatten(position, gemm.shape), cat.args["dim"] % len(cat.shape)
    strides = address.strides(axes_of(piece.shape))
    if strides is None or min(strides) < 0 or strides[dim] != gemm.shape[1]:
        return None
    row, size = strides[dim], piece.shape[dim]
    others = [(stride, piece.shape[other]) for other, stride in enumerate(strides) if other != dim]
    within_row = address.offset + sum(stride * (count - 1) for stride, count in others if stride < row)
    if within_row >= row or gemm.shape[0] % size or any(stride % (row * size) for stride, _ in others if stride >= row):
        return None
    joined = [
        stride // size * cat.shape[dim] if other != dim and stride >= row else stride
        for other, stride in enumerate(strides)
    ]
    return gemm, _Part((gemm.shape[0] // size, size, row), tuple(joined), address.offset)


def _view_of_joined(gemms: tuple[tuple[Node, tuple[int, ...]], ...], part: _Part) -> Rewrite:
    def rewrite(build: Builder, cat: Node) -> Node:
        joined = build.cat([build.reshape(build.rebuilt(gemm), shape) for gemm, shape in gemms], 1)
        view = {"shape": list(cat.shape), "strides": list(part.strides), "offset": part.offset}
        layout = list(dense_strides(joined.shape))
        return build.make("nbtune.strided", cat.shape, cat.dtype, source=joined, **view, source_strides=layout)

    return rewrite
