"""Interpolation. Coordinates come from the true sizes, and are clamped at the true edge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from compiler.ir.graph import Node
from compiler.ir.sizes import Extent, apply
from compiler.lowering.ops.maps import scales_of
from compiler.padding.dims import Padded, compact_dims
from compiler.padding.padder import Padder, Rule, each

_CUBIC = -0.75  # The slope of torch's cubic filter at its first zero.
_NEAREST, _ZEROS, _BORDER = 1, 0, 1

Axis = tuple[Extent, Extent, float | None]
"""The source's size, the result's, and the scale if one was given."""


def resized_axes(padder: Padder, node: Node) -> list[Axis]:
    scales = scales_of(node)
    padder.insist_fixed(node, scales)
    axes: list[Axis] = list(zip(node.source.shape[2:], node.shape[2:], padder.at(scales), strict=True))
    for size, stretched, scale in axes:
        # Some of ATen's kernels ignore the scale where a size stays the same or doubles.
        for ratio in (1, 2) if "nearest" in node.op else (1,):
            if scale and ratio < scale < ratio + 1:
                if padder.at(stretched) == padder.at(size) * ratio:
                    padder.insist_fixed(node, size, stretched)
                elif padder.varies([size, stretched]):
                    padder.require("ne", stretched, size * ratio)
    return axes


def has_whole_ratio(padder: Padder, axis: Axis) -> bool:
    size, stretched, scale = axis
    ratio = padder.at(stretched) // padder.at(size)
    return not padder.varies(axis) or (scale in (None, ratio) and padder.assume_equal([(stretched, size * ratio)]))


def _steps(padder: Padder, node: Node, axis: Axis, dtype: torch.dtype) -> tuple[Node, Any]:
    """The result's positions, and the distance between two of them in the source."""
    size, stretched, scale = axis
    positions = padder.build.cast(padder.build.arange(padder.at(stretched), node.type.device), dtype)
    if node.args.get("align_corners"):
        return positions, apply("truediv", size - 1, apply("max", stretched - 1, 1))
    return positions, 1 / scale if scale else apply("truediv", size, stretched)


def nearest_places(padder: Padder, node: Node, axis: Axis) -> Node:
    """For each position of the result, the source's element that it copies."""
    at, step = _steps(padder, node, axis, torch.float32)
    at = padder.compute("mul", padder.compute("add", at, 0.5) if "exact" in node.op else at, step)
    return padder.compute("minimum", padder.build.cast(at, torch.int64), axis[0] - 1)


def _nearest(padder: Padder, node: Node, args: Any) -> Padded:
    axes = resized_axes(padder, node)
    x = padder.compact(args.self, range(2, args.self.rank))
    if all(has_whole_ratio(padder, axis) for axis in axes):
        return padder.same(node, args, [*x.dims[:2], *compact_dims(node.result)[2:]], self=x)
    for place, axis in enumerate(axes, start=2):
        x = padder.take(x, place, nearest_places(padder, node, axis), axis[1])
    return x


def filter_taps(padder: Padder, node: Node, axis: Axis, dtype: torch.dtype) -> list[tuple[Node, Node]]:
    """Vectors of the pixels round each coordinate, with their weights."""
    build, compute, is_cubic = padder.build, padder.compute, "cubic" in node.op
    at, step = _steps(padder, node, axis, dtype)
    if node.args["align_corners"]:
        at = compute("mul", at, step)
    else:
        at = compute("sub", compute("mul", compute("add", at, 0.5), step), 0.5)
        at = at if is_cubic else compute("maximum", at, 0)
    below = build.unary("floor", at)
    share = compute("sub", at, below)
    rest = compute("add", compute("mul", share, -1), 1)

    def polynomial(distance: Node, first: float, *others: float) -> Node:
        value = compute("mul", distance, first)
        for coefficient in others[:-1]:
            value = compute("mul", compute("add", value, coefficient), distance)
        return compute("add", value, others[-1])

    weights = {0: rest, 1: share}
    if is_cubic:
        near, far = (_CUBIC + 2, -_CUBIC - 3, 0, 1), (_CUBIC, -5 * _CUBIC, 8 * _CUBIC, -4 * _CUBIC)
        outer = [polynomial(compute("add", each, 1), *far) for each in (share, rest)]
        weights = {-1: outer[0], 0: polynomial(share, *near), 1: polynomial(rest, *near), 2: outer[1]}
    first = build.cast(below, torch.int64)
    return [(compute("minimum", compute("add", first, gap), axis[0] - 1), weight) for gap, weight in weights.items()]


def _interpolate(padder: Padder, node: Node, args: Any) -> Padded:
    axes, wide = resized_axes(padder, node), torch.promote_types(node.dtype, torch.float32)
    x = padder.compact(args.self, range(2, args.self.rank))
    dims = [*x.dims[:2], *compact_dims(node.result)[2:]]
    if not padder.varies(axes):
        return padder.same(node, args, dims, self=x)
    if not node.dtype.is_floating_point:
        raise padder.refuse(node, axes)

    def blend(source: Padded, left: Sequence[Axis]) -> Node:
        if not left:
            return padder.build.cast(source.node, wide)
        place, total = source.rank - len(left), None
        for pixels, weights in filter_taps(padder, node, left[0], wide):
            inner = blend(padder.take(source, place, pixels, left[0][1]), left[1:])
            term = padder.compute("mul", inner, padder.along(weights, place, source.rank))
            total = padder.compute("add", total, term) if total else term
        assert total is not None
        return total

    return Padded(padder.build.cast(blend(x, axes), node.dtype), dims)


def _grid_sample(padder: Padder, node: Node, args: Any) -> Padded:
    """The grid is scaled to the true corner of a padded image."""
    build, name = padder.build, "self" if "cudnn" in node.op else "input"
    (x, grid), batch = padder.aligned([getattr(args, name), args.grid], [0, 0])
    x, grid = padder.compact(x, range(2, x.rank)), padder.masked(grid, 0, range(grid.rank - 1))
    dims, area = [batch, x.dims[1], *grid.dims[1:-1]], range(2, x.rank)
    if not padder.padded_axes(x, area):
        return padder.same(node, args, dims, grid=grid, **{name: x})
    edge = getattr(args, "padding_mode", _ZEROS)
    if getattr(args, "interpolation_mode", None) == _NEAREST or edge not in (_ZEROS, _BORDER):
        raise padder.refuse(node, x.dims[2:])  # Rounding would tip a tie, and a reflection needs the true edge.
    x, at = padder.masked(x, 0, area) if edge == _ZEROS else padder.extended(x, area), build.widen(grid.node)
    lost = int(getattr(args, "align_corners", True))
    sizes = [x.dims[axis][0] - lost for axis in reversed(area)]
    ratios = [apply("truediv", size, max(padder.at(size), 1)) if padder.varies(size) else 1.0 for size in sizes]
    scales = build.cat([build.reshape(padder.number(each, at.dtype, at.type.device), [1]) for each in ratios], 0)
    at = padder.compute("sub", padder.compute("mul", padder.compute("add", at, 1), scales), 1)
    given = vars(args) | {name: build.widen(x.node), "grid": at}
    sampled = padder.make(node.op, replace(node.type, dtype=at.dtype), dims, **given)
    return Padded(build.cast(sampled.node, node.dtype), dims)


RESIZING_RULES: dict[str, Rule] = {
    **each("upsample_nearest1d upsample_nearest2d upsample_nearest3d", _nearest),
    **each("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", _nearest),
    **each("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d", _interpolate),
    **each("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler", _grid_sample),
}
