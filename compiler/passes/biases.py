"""Rewrites a large bias that is gathered from a table, so that attention can read it without its being stored.

If the indices depend only on the distance from query to key, the bias becomes a view of a few of its rows. Otherwise
the indices are checked and narrowed once, and attention looks them up. `nbtune.restride` marks what is to be stored.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch

from compiler.ir.aten import OWN_OPS, overload
from compiler.ir.attention_op import SHORT_SEQUENCE
from compiler.ir.graph import Graph, Node, post_order
from compiler.ir.layout import ALIGNMENT, Strides, ceil_div, dense_strides, resized, round_up
from compiler.ir.options import Switches
from compiler.lowering.ops.lookups import indices_of
from compiler.lowering.ops.table import ATTENTION, kind_of, refusal
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.handwritten import Attention, find_attention
from compiler.passes.views import PERMUTE, RESHAPE

CACHED_BYTES = 16 << 20
"""A stored bias of this size stays in L2, where it is cheap to read."""

_UNCACHED_BYTES = 48 << 20  # One of this size comes from memory for each item of the batch.
_LEAST_RATIO = 4  # Between the two, a lookup for each score pays if the bias is this much larger than q, k and v.
_MOST_ENTRIES = 1 << 15  # Of a table, for each head.
_EMBEDDING, _INDEX = "aten.embedding.default", "aten.index.Tensor"
_RESTRIDE = "nbtune.restride"


class _Gather(NamedTuple):
    """A lookup in a matrix that has the heads along its other dimension."""

    node: Node
    indices: Node
    dim: int

    @property
    def heads(self) -> int:
        return self.node.source.shape[1 - self.dim]

    @property
    def entries(self) -> int:
        return self.node.source.shape[self.dim]

    def again(self, build: Builder, table: Node, indices: Node) -> Node:
        """The same op, which treats an index out of range alike, on other operands. The result has the heads last."""
        node, flat = self.node, build.reshape(indices, [indices.type.numel])
        operands = iter((table, flat))
        args = node.with_operands(lambda _: next(operands)).args
        found = build.make(node.op, resized(table.shape, self.dim, flat.shape[0]), table.dtype, **args)
        return build.reshape(
            build.permute(found, (self.dim, 1 - self.dim)), (*indices.shape, table.shape[1 - self.dim])
        )


def shrink_gathered_biases(graph: Graph, device: str, switches: Switches) -> dict[Node, Rewrite]:
    readers = [
        ([node.args["mask"]], node.operands[:3], (node.shape[-2], node.args["key"].shape[-2]))
        for node in graph.nodes
        if node.op == ATTENTION and node.args["mask"] and not refusal(node, device)
    ]
    for match in find_attention(graph, device) if "attention" not in switches.disabled else ():
        queries, keys = match.scores.shape[-2:]
        readers.append((match.terms, [*match.scores.operands, match.result.operands[1]], (queries, keys)))
    rewrites: dict[Node, Rewrite] = {}
    for terms, operands, sides in readers:
        traffic = sum(map(_bytes, operands))
        for gather in _gathers(terms, device) if sides[1] > SHORT_SEQUENCE else ():
            if _bytes(gather.node) <= CACHED_BYTES:
                continue
            if (matrix := _matrix(gather.indices, sides)) and _drift(matrix) == 0:
                rewrites[gather.node] = partial(_as_diagonals, gather, matrix)
            elif gather.entries <= _MOST_ENTRIES and _bytes(gather.node) > min(_UNCACHED_BYTES, _LEAST_RATIO * traffic):
                if gather.indices.shape[-2:] == sides:
                    rewrites[gather.node] = partial(_with_narrow_indices, gather, gather.indices.shape)
                elif gather.indices.type.numel == math.prod(sides):
                    rewrites[gather.node] = partial(_with_narrow_indices, gather, sides)
    return rewrites if rewrites and switches.use("pointwise") else {}


def has_cached_bias(match: Attention, device: str) -> bool:
    """Whether it adds a gathered bias that is small enough to be stored. None of its few tiles would be full."""
    scores = math.prod(match.scores.shape[-2:])
    gathers = (gather.node for gather in _gathers(match.terms, device))
    return any(node.type.numel >= scores and _bytes(node) <= CACHED_BYTES for node in gathers)


def is_left_to_attention(node: Node) -> bool:
    """Whether it is a lookup that `_with_narrow_indices` made."""
    return node.op == _EMBEDDING and node.source.op == _RESTRIDE and node.args["indices"].op == "aten.clamp.default"


def _bytes(node: Node) -> int:
    return node.type.numel * node.dtype.itemsize


def _gathers(terms: list[Node], device: str) -> list[_Gather]:
    def parts(node: Node) -> list[Node]:
        is_followed = kind_of(node) in ("view", "pointwise") and node.op != _RESTRIDE
        return node.operands if is_followed and node.type.numel > SHORT_SEQUENCE else []

    seen: dict[Node, None] = {}
    for term in terms:
        for node in post_order(term, parts, seen):
            seen[node] = None
    gathers = []
    for node in seen:
        if node.op in (_EMBEDDING, _INDEX, "aten.index_select.default"):
            (indices, dim), *others = indices_of(node)
            is_table = len(node.source.shape) == 2 and node.dtype.is_floating_point
            if is_table and not others and not refusal(node, device):
                gathers.append(_Gather(node, indices, dim % 2))
    return gathers


def _matrix(indices: Node, sides: tuple[int, int]) -> Node | None:
    """The indices as one matrix of queries by keys, before any flattening."""
    indices = indices.source if indices.op == RESHAPE and indices.shape[-2:] != sides else indices
    return indices if indices.shape[-2:] == sides and indices.type.numel == math.prod(sides) else None


def _drift(matrix: Node) -> int | None:
    """By how much it grows with each step down a diagonal. None if that varies, or cannot be told."""
    drifts: dict[Node, int | None] = {}
    for node in post_order(matrix, lambda node: node.operands if _is_followed(node) else [], drifts):
        given = [drifts[operand] for operand in node.operands] if _is_followed(node) else [None]
        known = [drift for drift in given if drift is not None]
        drifts[node] = _own_drift(node, known) if known == given else 0 if node.type.numel == 1 else None
    return drifts[matrix]


def _is_followed(node: Node) -> bool:
    if node.op in (RESHAPE, PERMUTE):
        are_vectors = all(each.type.numel in each.shape[-2:] for each in (node, node.source))
        return are_vectors or (node.op == RESHAPE and node.shape[-2:] == node.source.shape[-2:])
    if node.op in ("aten.arange.start_step", "aten.full.default", "aten.expand.default", "nbtune.cast"):
        return True
    return kind_of(node) == "pointwise" and node.op not in OWN_OPS and torch.Tag.pointwise in overload(node.op).tags


def _own_drift(node: Node, operands: list[int]) -> int | None:
    is_exact = all(each.dtype in (torch.int32, torch.int64) for each in (node, *node.operands))
    if node.op == "aten.arange.start_step":
        is_whole = isinstance(node.args["start"], int) and isinstance(node.args["step"], int)
        return node.args["step"] if is_exact and is_whole else None
    if not any(operands):
        return 0
    if is_exact and node.op in ("aten.add.Tensor", "aten.sub.Tensor") and node.args["alpha"] == 1:
        return operands[0] + sum(operands[1:]) * (1 if node.op == "aten.add.Tensor" else -1)
    return operands[0] if kind_of(node) == "view" or (is_exact and node.op == "nbtune.cast") else None


def _as_diagonals(gather: _Gather, matrix: Node, build: Builder, node: Node) -> Node:
    """Stores the last few rows, lengthened. Each earlier row is one of them, shifted by a whole aligned load."""
    (queries, keys), heads, rows = matrix.shape[-2:], gather.heads, ALIGNMENT // node.dtype.itemsize
    shifts = ceil_div(queries, rows)
    longest = (shifts - 1) * rows
    width = round_up(longest + keys, rows)
    row = build.reshape(build.arange(rows, node.type.device), (rows, 1))
    distance = build.binary("sub", build.expand(build.arange(width, node.type.device), (rows, width)), row)
    distance = build.binary("sub", distance, longest)
    # Each diagonal is read where it starts, and only those that exist: any other's index may be out of range.
    starts = [_clamped(build, build.binary("mul", distance, -1), queries), _clamped(build, distance, keys)]
    whole = build.reshape(build.rebuilt(matrix), (queries, keys))
    indices = build.make(_INDEX, (rows, width), matrix.dtype, whole, starts)
    stored = build.permute(gather.again(build, node.source, indices), (2, 0, 1))
    layout, shape = dense_strides(stored.shape), [heads, shifts, rows, keys]
    where = {"strides": [rows * width, rows, width, 1], "offset": 0, "source_strides": list(layout)}
    bias = build.make("nbtune.strided", shape, node.dtype, source=_pinned(build, stored, layout), shape=shape, **where)
    bias = build.reshape(build.make("aten.flip.default", shape, node.dtype, bias, [1]), (heads, shifts * rows, keys))
    bias = build.slice(bias, 1, 0, queries)
    return build.reshape(bias if gather.dim else build.permute(bias, (1, 2, 0)), node.shape)


def _with_narrow_indices(gather: _Gather, shape: tuple[int, ...], build: Builder, node: Node) -> Node:
    """Looking the indices up in `arange` checks and wraps them. A clamp then tells attention that they are in range."""
    entries, rank = gather.entries, len(shape)
    numbers = build.cast(build.arange(entries, node.type.device), torch.uint8 if entries <= 256 else torch.int16)
    numbers = build.reshape(numbers, resized((1, 1), gather.dim, entries))
    narrow = build.reshape(gather.again(build, numbers, build.rebuilt(gather.indices)), shape)
    narrow = _pinned(build, narrow, dense_strides(resized(shape, rank - 1, round_up(shape[-1], ALIGNMENT))))
    table = _pinned(build, build.permute(node.source, (gather.dim, 1 - gather.dim)), (1, entries))
    indices = _clamped(build, build.cast(narrow, torch.int32), entries)
    bias = build.make(_EMBEDDING, (*shape, gather.heads), node.dtype, table, indices)
    return build.reshape(build.permute(bias, (rank, *range(rank))) if gather.dim else bias, node.shape)


def _clamped(build: Builder, indices: Node, size: int) -> Node:
    return build.make("aten.clamp.default", indices.shape, indices.dtype, indices, 0, size - 1)


def _pinned(build: Builder, node: Node, strides: Strides) -> Node:
    return build.make(_RESTRIDE, node.shape, node.dtype, source=node, strides=list(strides))
