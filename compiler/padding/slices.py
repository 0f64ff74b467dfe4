"""Ops that cut a dimension, or join several. Where a place along it varies, they become lookups."""

from __future__ import annotations

import itertools
from typing import Any

from compiler.ir.graph import Node
from compiler.ir.sizes import Extent, apply
from compiler.padding.dims import Padded, compact_dims, parts
from compiler.padding.padder import Padder, Rule, each, size_of


def narrow(padder: Padder, x: Padded, axis: int, start: Extent, size: Extent, step: int = 1) -> Padded:
    x = padder.compact(x, [axis])
    first, count, dims = padder.at(start), padder.at(size), list(x.dims)
    if padder.varies(start):
        steps = padder.compute("mul", padder.build.arange(count, x.node.type.device), step)
        return padder.take(x, axis, padder.compute("add", steps, start), size)
    dims[axis] = (size,)
    return Padded(
        padder.build.slice(x.node, axis % x.rank, first, first + max(count - 1, 0) * step + bool(count), step), dims
    )


def place_of(padder: Padder, index: Extent | None, length: Extent) -> Extent:
    """A slice's bound, counted from the start. One that is not negative at the bucket must not be in a call."""
    if index is None or (not padder.varies(index) and padder.at(index) >= 0):
        return padder.at(index or 0)
    padder.require("ge" if padder.at(index) >= 0 else "lt", index, 0)
    return index if padder.at(index) >= 0 else apply("max", length + index, 0)


def _slice(padder: Padder, node: Node, args: Any) -> Padded:
    length, size = node.source.shape[args.dim], node.shape[args.dim]
    if size == length and args.step == 1:
        return args.self
    if padder.varies(args.step):
        raise padder.refuse(node, args.step)
    return narrow(padder, args.self, args.dim, place_of(padder, args.start, length), size, padder.at(args.step))


def _picked(padder: Padder, x: Padded, axis: int, index: Extent) -> Padded:
    axis %= x.rank
    part = narrow(padder, x, axis, place_of(padder, index, size_of(x.dims[axis])), 1)
    shape = [size for place, size in enumerate(part.node.shape) if place != axis]
    return Padded(padder.build.reshape(part.node, shape), [*part.dims[:axis], *part.dims[axis + 1 :]])


def _select(padder: Padder, node: Node, args: Any) -> Padded:
    return _picked(padder, args.self, args.dim, args.index)


def _unbind(padder: Padder, node: Node, args: Any) -> Padded:
    return parts([_picked(padder, args.self, args.dim, index) for index in range(len(node.result))])  # type: ignore[arg-type]


def _split(padder: Padder, node: Node, args: Any) -> Padded:
    sizes = [part.shape[args.dim] for part in node.result]  # type: ignore[union-attr]
    starts = itertools.accumulate(sizes, initial=0)
    return parts([narrow(padder, args.self, args.dim, start, size) for start, size in zip(starts, sizes, strict=False)])


def _cat(padder: Padder, node: Node, args: Any) -> Padded:
    axis = args.dim % len(node.shape)
    pieces = [padder.compact(piece, [axis]) for piece in args.tensors if piece.node.type.numel]
    dims = compact_dims(node.result)
    if not pieces:
        return padder.same(node, args, dims)
    for other in set(range(len(dims))) - {axis}:
        pieces, dims[other] = padder.aligned(pieces, [other] * len(pieces))
    joined = padder.same(node, args, dims, tensors=pieces)
    sizes = [piece.dims[axis][0] for piece in pieces]
    if not padder.varies(sizes[:-1]):
        return joined
    # Each piece's padding is skipped.
    index = positions = padder.build.arange(joined.node.shape[axis], node.type.device)
    for end in itertools.accumulate(sizes[:-1]):
        moved = padder.compute("add", positions, padder.at(end) - end)
        index = padder.where(padder.compute("ge", positions, end), moved, index)
    return padder.take(joined, axis, index, node.shape[axis])


SLICE_RULES: dict[str, Rule] = {
    **each("slice.Tensor", _slice),
    **each("select.int", _select),
    **each("unbind.int", _unbind),
    **each("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes", _split),
    **each("cat", _cat),
}
