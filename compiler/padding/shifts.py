"""Ops that move elements along a dimension: borders, flips, rolls, and writes to a slice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from compiler.ir.graph import Node
from compiler.ir.layout import resized
from compiler.ir.sizes import Extent, apply
from compiler.padding.dims import Padded
from compiler.padding.padder import Padder, Rule, each, size_of
from compiler.padding.reductions import count_of
from compiler.padding.reshapes import reshape
from compiler.padding.slices import place_of


def _positions(padder: Padder, x: Padded, size: Extent) -> Node:
    return padder.build.arange(padder.at(size), x.node.type.device)


def _borders(amounts: Sequence[Extent]) -> list[tuple[int, Extent, Extent]]:
    """Each axis that changes, with what is added before it and after it."""
    pairs = enumerate(zip(amounts[::2], amounts[1::2], strict=True))
    return [(-1 - place, before, after) for place, (before, after) in pairs if (before, after) != (0, 0)]


def _constant_pad(padder: Padder, node: Node, args: Any) -> Padded:
    x, borders = args.self, _borders(args.pad)
    x = padder.compact(x, [axis for axis, _, _ in borders])
    if not padder.varies([args.value, args.pad[::2]]):
        dims = list(x.dims)
        for axis, _, _ in borders:
            dims[axis] = (node.shape[axis],)
        shown = [axis for axis, _, after in borders if padder.varies(after) or padder.at(after) > 0]
        return padder.same(node, args, dims, self=padder.masked(x, args.value, shown))
    for axis, before, _ in borders:
        index, (size,) = padder.compute("sub", _positions(padder, x, node.shape[axis]), before), x.dims[axis]
        x = padder.take(x, axis, index, node.shape[axis])
        x = replace(x, node=padder.where(padder.along(padder.within(index, size), axis, x.rank), x.node, args.value))
    return x


def _edge_pad(padder: Padder, node: Node, args: Any) -> Padded:
    x, borders = args.self, _borders(args.padding)
    if not padder.varies([args.padding, [x.dims[axis] for axis, _, _ in borders]]):
        changed = {axis % x.rank for axis, _, _ in borders}
        return padder.same(
            node, args, [(node.shape[axis],) if axis in changed else x.dims[axis] for axis in range(x.rank)]
        )
    for axis, before, _ in borders:
        x = padder.compact(x, [axis])
        index, last = padder.compute("sub", _positions(padder, x, node.shape[axis]), before), x.dims[axis][0] - 1
        if "reflection" in node.op:
            index = padder.build.unary("abs", index)
            index = padder.compute("minimum", index, _subtracted(padder, last * 2, index))
        else:
            index = padder.compute("minimum", index, last)
        x = padder.take(x, axis, index, node.shape[axis])
    return x


def _subtracted(padder: Padder, number: Extent, index: Node) -> Node:
    return padder.compute("add", padder.compute("mul", index, -1), number)


def _flip(padder: Padder, node: Node, args: Any) -> Padded:
    x, padded = args.self, padder.padded_axes(args.self, args.dims)
    if plain := [axis for axis in args.dims if axis % x.rank not in padded]:
        x = padder.same(node, args, x.dims, dims=plain)
    for axis in padded:
        size = size_of(x.dims[axis])
        index = _subtracted(padder, size - 1, _positions(padder, x, size))
        x = padder.take(padder.compact(x, [axis]), axis, index, size)
    return x


def _rolled(padder: Padder, x: Padded, axis: int, shift: Extent) -> Padded:
    size, source = size_of(x.dims[axis]), x.node
    if not padder.varies([size, shift]):
        moved = padder.build.make("aten.roll.default", source.shape, source.dtype, source, [padder.at(shift)], [axis])
        return replace(x, node=moved)
    index = padder.compute("sub", _positions(padder, x, size), apply("mod", shift, size))
    index = padder.where(padder.compute("lt", index, 0), padder.compute("add", index, size), index)
    return padder.take(padder.compact(x, [axis]), axis, index, size)


def _roll(padder: Padder, node: Node, args: Any) -> Padded:
    x = args.self
    if not args.dims:
        flat = reshape(padder, x, [count_of(x, range(x.rank))])
        return reshape(padder, _rolled(padder, flat, 0, args.shifts[0]), node.shape)
    if not padder.varies([args.shifts, [x.dims[axis] for axis in args.dims]]):
        return padder.same(node, args, x.dims)
    for axis, shift in zip(args.dims, args.shifts, strict=True):
        x = _rolled(padder, x, axis, shift)
    return x


def _written(padder: Padder, x: Padded, part: Padded, axis: int, start: Extent, step: int) -> Padded:
    build, (x, part) = padder.build, (padder.compact(each, [axis]) for each in (x, part))
    for other in set(range(x.rank)) - {axis}:
        (x, part), _ = padder.aligned([x, part], [other, other])
    if not part.node.type.numel:
        return x
    part, (count,) = replace(part, node=build.cast(part.node, x.node.dtype)), part.dims[axis]
    distance = padder.compute("sub", _positions(padder, x, x.node.shape[axis]), start)
    inside = padder.within(distance, count * step)
    if padder.varies(start):
        index = padder.compute("floor_divide", distance, step) if step > 1 else distance
        if step > 1:
            inside = padder.compute(
                "logical_and", inside, padder.compute("eq", padder.compute("mul", index, step), distance)
            )
        written = padder.take(part, axis, index, x.dims[axis][0]).node
    else:
        bounds = axis, padder.at(start), padder.at(start) + (padder.at(count) - 1) * step + 1, step
        written = build.make("aten.slice_scatter.default", x.node.shape, x.node.dtype, x.node, part.node, *bounds)
        if not padder.is_padded((count,)):
            return replace(x, node=written)
    return replace(x, node=padder.where(padder.along(inside, axis, x.rank), written, x.node))


def _slice_scatter(padder: Padder, node: Node, args: Any) -> Padded:
    padder.insist_fixed(node, args.step)
    start = place_of(padder, args.start, node.shape[args.dim])
    return _written(padder, args.self, args.src, args.dim % args.self.rank, start, padder.at(args.step))


def _select_scatter(padder: Padder, node: Node, args: Any) -> Padded:
    x, axis, given = args.self, args.dim % args.self.rank, args.src
    part = padder.build.reshape(given.node, resized(x.node.shape, axis, 1))
    dims = [*given.dims[:axis], (1,), *given.dims[axis:]]
    return _written(padder, x, Padded(part, dims), axis, place_of(padder, args.index, node.shape[axis]), 1)


SHIFT_RULES: dict[str, Rule] = {
    **each("constant_pad_nd", _constant_pad),
    **each("reflection_pad1d reflection_pad2d reflection_pad3d", _edge_pad),
    **each("replication_pad1d replication_pad2d replication_pad3d", _edge_pad),
    **each("flip", _flip),
    **each("roll", _roll),
    **each("slice_scatter", _slice_scatter),
    **each("select_scatter", _select_scatter),
}
