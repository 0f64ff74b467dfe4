"""Convolutions and pools. The padding is masked only along the axes where a true window can reach it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from compiler.ir.geometry import per_axis
from compiler.ir.graph import Node
from compiler.ir.layout import resized
from compiler.padding.dims import Dim, Padded, compact_dims, parts
from compiler.padding.padder import Padder, Rule, each
from compiler.padding.reductions import lowest

_MOST_BINS = 32  # An adaptive pool along a padded axis reads that axis once for each.


def _geometry(padder: Padder, node: Node, args: Any, rank: int, *names: str) -> list[list[int]]:
    values = [getattr(args, name) or args.kernel_size for name in names]  # No stride means the window's size.
    padder.insist_fixed(node, values)
    return [per_axis(padder.at(each), rank) for each in values]


def _window_dims(x: Padded, result: Any, rank: int) -> list[Dim]:
    return [*x.dims[:-rank], *compact_dims(result)[-rank:]]


def _pool_rank(node: Node) -> int:
    return 3 if "3d" in node.op else 2


def _convolution(padder: Padder, node: Node, args: Any) -> Padded:
    rank = args.input.rank - 2
    padder.insist_fixed(node, args.input.dims[1], args.weight.dims, args.groups)
    x, reached = padder.compact(args.input, range(-rank, 0)), []
    geometry = _geometry(padder, node, args, rank, "stride", "padding", "dilation", "output_padding")
    for axis, (stride, margin, dilation, extra) in enumerate(zip(*geometry, strict=True), start=2):
        span = dilation * (args.weight.node.shape[axis] - 1) + 1
        # At a stride of 1 a library may use Winograd or an FFT, which spread a NaN beyond its windows.
        spreads = span > 1 and max(geometry[0]) == 1
        if spreads or (span + extra > stride + margin if args.transposed else margin):
            reached.append(axis)
    dims = [x.dims[0], *compact_dims(node.result)[1:]]
    return padder.same(node, args, dims, input=padder.masked_for_all(x, reached))


def _pooled_source(padder: Padder, node: Node, args: Any, fill: Any) -> tuple[Padded, list[int]]:
    """With the padded axes along which a window hangs over the true end."""
    rank = _pool_rank(node)
    x = padder.compact(args.self, range(-rank, 0))
    *_, margins = _geometry(padder, node, args, rank, "kernel_size", "stride", "padding")
    axes = padder.padded_axes(x, [axis for axis in range(-rank, 0) if margins[axis] or getattr(args, "ceil_mode", 0)])
    return padder.masked(x, fill, axes), axes


def _max_pool(padder: Padder, node: Node, args: Any) -> Padded:
    rank, (x, _) = _pool_rank(node), _pooled_source(padder, node, args, lowest(args.self.node.dtype))
    if node.is_tensor:
        return padder.same(node, args, _window_dims(x, node.result, rank), self=x)
    dims = _window_dims(x, node.result[0], rank)  # type: ignore[index]
    values, places = padder.results(padder.same(node, args, [dims, dims], self=x))
    return parts([values, replace(places, node=_true_places(padder, places.node, x.dims[-rank:]))])


def _true_places(padder: Padder, places: Node, area: Sequence[Dim]) -> Node:
    """From offsets into the padded area to those into the true one."""
    if not any(map(padder.is_padded, area[1:])):
        return places
    *outer, (size,) = area
    rows = padder.compute("floor_divide", places, padder.at(size))
    column = padder.compute("sub", places, padder.compute("mul", rows, padder.at(size)))
    return padder.compute("add", column, padder.compute("mul", _true_places(padder, rows, outer), size))


def _average_pool(padder: Padder, node: Node, args: Any) -> Padded:
    build, rank, (x, overhung) = padder.build, _pool_rank(node), _pooled_source(padder, node, args, 0)
    dims = _window_dims(x, node.result, rank)
    if not overhung or args.divisor_override or (args.count_include_pad and not args.ceil_mode):
        return padder.same(node, args, dims, self=x)
    wide = build.widen(x.node)
    given = vars(args) | {"self": wide, "divisor_override": 1}
    result = padder.make(node.op, replace(node.type, dtype=wide.dtype), dims, **given).node
    geometry = zip(*_geometry(padder, node, args, rank, "kernel_size", "stride", "padding"), strict=True)
    for axis, (window, stride, margin) in enumerate(geometry, start=-rank):
        counted = margin if args.count_include_pad else 0
        steps = padder.compute("mul", padder.build.arange(result.shape[axis], node.type.device), stride)
        end = padder.compute("minimum", padder.compute("add", steps, window - margin), x.dims[axis][0] + counted)
        covered = padder.compute("sub", end, padder.compute("maximum", padder.compute("sub", steps, margin), -counted))
        result = padder.compute("div", result, padder.along(build.cast(covered, wide.dtype), axis, x.rank))
    return Padded(build.cast(result, node.dtype), dims)


def _adaptive_pool(padder: Padder, node: Node, args: Any) -> Padded:
    """Axis by axis, each bin is a masked reduction of the whole axis."""
    build, rank, is_mean = padder.build, _pool_rank(node), node.is_tensor
    result: Any = node.result if is_mean else node.result[0]  # type: ignore[index]
    x = padder.compact(args.self, range(-rank, 0))
    dims, sizes = _window_dims(x, result, rank), [x.dims[-rank:], result.shape[-rank:]]
    if not padder.varies(sizes):
        return padder.same(node, args, dims if is_mean else [dims, dims], self=x)
    if max(padder.at(result.shape[-rank:])) > _MOST_BINS:
        raise padder.refuse(node, sizes)
    pooled = build.widen(x.node)
    for axis in range(x.rank - rank, x.rank):
        (size,), count, shape = x.dims[axis], result.shape[axis], pooled.shape
        bins = padder.compute("mul", padder.build.arange(padder.at(count), result.device), size)
        start = padder.compute("floor_divide", bins, count)
        end = padder.compute("floor_divide", padder.compute("add", bins, size + count - 1), count)
        at = padder.along(padder.build.arange(shape[axis], result.device), axis + 1, x.rank + 1)
        low, high = (padder.along(each, axis, x.rank + 1) for each in (start, end))
        inside = padder.compute("logical_and", padder.compute("ge", at, low), padder.compute("lt", at, high))
        terms = padder.where(
            inside, build.reshape(pooled, [*shape[:axis], 1, *shape[axis:]]), 0 if is_mean else -math.inf
        )
        pooled = build.reduce("aten.sum.dim_IntList" if is_mean else "aten.amax.default", terms, [axis + 1])
        if is_mean:
            pooled = padder.compute("div", pooled, build.cast(padder.compute("sub", high, low), pooled.dtype))
        pooled = build.reshape(pooled, resized(shape, axis, padder.at(count)))
    values = Padded(build.cast(pooled, result.dtype), dims)
    return values if is_mean else parts([values, padder.refuse(node, sizes)])


def _im2col(padder: Padder, node: Node, args: Any) -> Padded:
    """The windows are counted row by row, and each row keeps its padding."""
    padder.insist_fixed(node, args.self.dims[-3])
    x, _ = _pooled_source(padder, node, args, 0)
    geometry = zip(
        x.dims[-2:], *_geometry(padder, node, args, 2, "kernel_size", "stride", "padding", "dilation"), strict=True
    )
    counts = [
        (size + (2 * margin - dilation * (window - 1) - 1)) // stride + 1
        for (size,), window, stride, margin, dilation in geometry
    ]
    return padder.same(node, args, [*x.dims[:-3], (node.shape[-2],), padder.joined(counts)], self=x)


WINDOW_RULES: dict[str, Rule] = {
    **each("convolution", _convolution),
    **each("max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices", _max_pool),
    **each("avg_pool2d avg_pool3d", _average_pool),
    **each("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d", _adaptive_pool),
    **each("im2col", _im2col),
}
