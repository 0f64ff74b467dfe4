"""Ops that take indices. An index in the padding is replaced, and one past the true size still fails."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from compiler.ir.graph import Node
from compiler.ir.sizes import Extent
from compiler.lowering.ops.lookups import EMBEDDING_BAG
from compiler.padding.dims import Padded, compact_dims, parts
from compiler.padding.padder import Padder, Rule, each

_MOVES = {*(f"aten.{name}.default" for name in ("view", "unsqueeze", "expand", "alias", "clone")), "aten.slice.Tensor"}


def safe_indices(padder: Padder, indices: Padded, size: Extent, wraps: bool = False) -> Padded:
    """For a compact dimension of that true size. With `wraps`, a negative index counts from its end."""
    indices = padder.masked(indices, 0)
    if not padder.is_padded((size,)):
        return indices
    index = indices.node
    if wraps:
        index = padder.where(padder.compute("lt", index, 0), padder.compute("add", index, size), index)
    return replace(indices, node=padder.where(padder.within(index, size), index, padder.at(size)))


def checked(padder: Padder, given: Node, indices: Padded, x: Padded, axis: int, wraps: bool = False) -> Padded:
    """Safe indices into a compact axis of `x`. `given` is their node in the symbolic graph."""
    size, count = x.dims[axis][0] if x.rank else 1, _counts_up_to(given)
    if count is not None and all(point(count) <= point(size) for point in (padder.at, *padder.probes)):
        # These are in range in the padding too. Left as they are, what they look up may still fold to a constant.
        padder.require("le", count, size)
        return indices
    index = padder.build.moved(indices.node, x.node.type.device)  # The true sizes are not on the host.
    return safe_indices(padder, replace(indices, node=index), size, wraps)


def _counts_up_to(indices: Node) -> Extent | None:
    """`n`, if they are taken from `arange(n)`."""
    while indices.op != "input" and indices.is_tensor and indices.dtype == torch.int64 and indices.operands:
        adds_nothing = indices.op == "aten.add.Tensor" and indices.args["other"] == 0
        if not (adds_nothing or indices.op in _MOVES):
            return None
        indices = indices.source
    counts = indices.op.startswith("aten.arange") and indices.dtype == torch.int64
    is_plain = counts and indices.args.get("start", 0) == 0 and indices.args.get("step", 1) == 1
    return indices.shape[0] if is_plain else None


def _embedding(padder: Padder, node: Node, args: Any) -> Padded:
    table = padder.compact(args.weight, [0])
    indices = checked(padder, node.args["indices"], args.indices, table, 0)
    return padder.same(node, args, [*indices.dims, table.dims[1]], weight=table, indices=indices)


def _index_select(padder: Padder, node: Node, args: Any) -> Padded:
    x = padder.compact(args.self, [args.dim])
    index, dims = checked(padder, node.args["index"], args.index, x, args.dim), list(x.dims)
    if dims:
        dims[args.dim] = index.dims[0] if index.rank else (1,)
    return padder.same(node, args, dims, self=x, index=index)


def _gather(padder: Padder, node: Node, args: Any) -> Padded:
    x, index = padder.compact(args.self, [args.dim]), args.index
    for axis in range(min(x.rank, index.rank)):
        if axis != args.dim % x.rank and x.dims[axis] != index.dims[axis]:
            x, index = padder.compact(x, [axis]), padder.compact(index, [axis])
    index = checked(padder, node.args["index"], index, x, args.dim)
    return padder.same(node, args, index.dims, self=x, index=index)


def _index(padder: Padder, node: Node, args: Any) -> Padded:
    x, indices = padder.compact(args.self), list(args.indices)
    for axis, index in enumerate(indices):
        if index is not None and index.node.dtype in (torch.bool, torch.uint8):
            raise padder.refuse(node, x.dims, index.dims)
        indices[axis] = index and checked(padder, node.args["indices"][axis], padder.compact(index), x, axis, True)
    return padder.same(node, args, self=x, indices=indices)


def _embedding_bag(padder: Padder, node: Node, args: Any) -> Padded:
    """Bags in the padding are empty, and one more bag takes the indices in the padding."""
    build, table, (bags, *others) = padder.build, padder.compact(args.weight), node.result  # type: ignore[misc]
    indices, weights = padder.compact(args.indices), args.per_sample_weights
    if indices.rank != 1 or bags is None:
        raise padder.refuse(node, indices.dims, args.offsets.dims, table.dims)
    count, offsets = indices.dims[0][0], padder.compact(args.offsets)
    end = build.reshape(padder.number(count, offsets.node.dtype, bags.device), [1])
    starts = build.cat([padder.masked(offsets, count).node, end], 0)
    rows, width = padder.at(bags.shape)
    pooled = build.make(
        EMBEDDING_BAG,
        [starts.shape[0], width],
        bags.dtype,
        weight=table.node,
        indices=safe_indices(padder, indices, table.dims[0][0]).node,
        offsets=starts,
        mode=args.mode,
        per_sample_weights=weights and padder.compact(weights).node,
        include_last_offset=False,
        padding_idx=args.padding_idx,
    )
    refusal = padder.refuse(node, indices.dims, offsets.dims, table.dims)
    return parts([Padded(build.slice(pooled, 0, 0, rows), compact_dims(bags)), *[refusal] * len(others)])


LOOKUP_RULES: dict[str, Rule] = {
    **each("embedding", _embedding),
    **each("index_select", _index_select),
    **each("gather", _gather),
    **each("index.Tensor", _index),
    **each("_embedding_bag _embedding_bag_forward_only", _embedding_bag),
}
