"""Sliding-window ops: pooling, interpolation, im2col and depthwise convolution."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from compiler.ir.geometry import geometry
from compiler.ir.graph import Node
from compiler.lowering import functions as fn
from compiler.lowering.index import ZERO, Index, unflatten
from compiler.lowering.memory import Guard, Guards
from compiler.lowering.ops.maps import exact_ratio, scales_of
from compiler.lowering.ops.rule import Lowering
from compiler.lowering.value import Value, constant, where

if TYPE_CHECKING:
    from compiler.lowering.evaluator import Site

POOL_BACKWARD = "nbtune.max_pool2d_backward"
DEPTHWISE = "nbtune.depthwise_convolution"
MOST_TAPS = 81
"""Windows are unrolled, and a larger one takes too long to build."""
_CUBIC = -0.75  # The slope of torch's cubic filter at its first zero.


def tap_guards(node: Node, pixel: Sequence[Index], tap: Sequence[Index | int]) -> Guards:
    """The source coordinates of one tap of a pixel's window, as a bounds check for each spatial dimension."""
    rank = len(tap)
    strides, dilations, paddings = (geometry(node, name, rank) for name in ("stride", "dilation", "padding"))
    image = node.args.get("input", node.source)  # A backward op starts with a gradient.
    sides = zip(pixel, tap, strides, dilations, paddings, image.shape[-rank:], strict=True)
    return tuple(Guard(at * stride + step * gap - margin, size) for at, step, stride, gap, margin, size in sides)


def _taps(site: Site, window: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Guards]]:
    """Each tap of the window that does not always fall in the padding."""
    for tap in itertools.product(*map(range, window)):
        guards = tap_guards(site.node, site.position[-len(window) :], tap)
        if not any(guard.never_holds for guard in guards):
            yield tap, guards


def _read(site: Site, guards: Guards, outside: float, leading: Sequence[Index] | None = None) -> Value:
    leading = site.position[: -len(guards)] if leading is None else leading
    return site.read_or(site.node.source, (*leading, *(guard.index for guard in guards)), guards, outside)


def _total(values: Sequence[Value], dtype: torch.dtype) -> Value:
    return functools.reduce(Value.__add__, values) if values else constant(0, dtype)


def _max_pool(site: Site, rank: int) -> Value:
    taps = _taps(site, geometry(site.node, "kernel_size", rank))
    values = [_read(site, guards, -math.inf) for _, guards in taps]
    return functools.reduce(fn.maximum, values) if values else constant(-math.inf, site.node.dtype)


def _max_pool_backward(site: Site) -> Value:
    """A pixel looks at the few windows that may cover it, and takes the gradients of those that picked it."""
    args, (*leading, row, column) = site.node.args, site.position
    sides = zip((row, column), args["stride"], args["padding"], args["taps"], args["indices"].shape[2:], strict=True)
    windows = [
        [Guard((at + margin) // stride - back, count) for back in range(taps)]
        for at, stride, margin, taps, count in sides
    ]
    own, parts = (row * args["size"][1] + column).value(), []
    for guards in itertools.product(*windows):
        position = (*leading, *(guard.index for guard in guards))
        picked = site.read_or(args["indices"], position, guards, -1).to(torch.int32).equals(own)
        parts.append(where(picked, site.read(args["gradient"], position, guards), 0))
    return _total(parts, site.node.dtype)


def _average_pool(site: Site, rank: int) -> Value:
    node = site.node
    window, strides, paddings = (geometry(node, name, rank) for name in ("kernel_size", "stride", "padding"))
    total = _total([_read(site, guards, 0) for _, guards in _taps(site, window)], node.dtype)
    if node.args["divisor_override"]:
        return total / node.args["divisor_override"]
    count = total.like(1)
    for dim in range(-rank, 0):
        margin = paddings[dim] if node.args["count_include_pad"] else 0
        start = (site.position[dim] * strides[dim] - paddings[dim]).value()
        covered = fn.minimum(start + window[dim], node.source.shape[dim] + margin) - fn.maximum(start, -margin)
        count = count * covered.to(total.dtype)
    return total / count


def _adaptive_window(node: Node, rank: int) -> list[int]:
    sizes = zip(node.source.shape[-rank:], node.shape[-rank:], strict=True)
    return [size // count if size % count == 0 else min(size, size // count + 2) for size, count in sizes]


def _adaptive_taps(site: Site, rank: int, outside: float) -> tuple[list[Value], list[Index]]:
    """The values in the window, and its length along each dimension."""
    node = site.node
    sizes = list(zip(site.position[-rank:], node.source.shape[-rank:], node.shape[-rank:], strict=True))
    starts = [index * size // count for index, size, count in sizes]
    lengths = [
        ((index + 1) * size + (count - 1)) // count - start
        for (index, size, count), start in zip(sizes, starts, strict=True)
    ]
    values = []
    for tap in itertools.product(*map(range, _adaptive_window(node, rank))):
        guards = [Guard(length - (step + 1), 1 << 30) for length, step in zip(lengths, tap, strict=True)]
        position = (*site.position[:-rank], *(start + step for start, step in zip(starts, tap, strict=True)))
        values.append(site.read_or(node.source, position, guards, outside))
    return values, lengths


def _adaptive_max_pool(site: Site, rank: int) -> Value:
    return functools.reduce(fn.maximum, _adaptive_taps(site, rank, -math.inf)[0])


def _adaptive_average_pool(site: Site, rank: int) -> Value:
    values, lengths = _adaptive_taps(site, rank, 0)
    total = _total(values, site.node.dtype)
    return total / functools.reduce(Value.__mul__, (length.value().to(total.dtype) for length in lengths))


def _linear_taps(at: Value) -> list[tuple[Value, Value]]:
    at = fn.maximum(at, 0)
    below = at.to(torch.int32)
    share = at - below.to(at.dtype)
    return [(below, 1 - share), (below + 1, share)]


def _phased_taps(site: Site, dim: int) -> list[tuple[Value, Value]] | None:
    """As `_linear_taps`, where the place between two pixels is a constant. Neighbours then share their loads."""
    if not (ratio := linear_ratio(site.node, dim)):
        return None
    at = site.position[dim] * 2 + (1 - ratio)
    below, phase = at // (2 * ratio), at % (2 * ratio)
    if phase.terms:
        return None
    share = constant(phase.offset / (2 * ratio), torch.promote_types(site.node.dtype, torch.float32))
    if below.low >= 0:
        return [(below.value(), 1 - share), ((below + 1).value(), share)]
    pixel, share = fn.maximum(below.value(), 0), where(below.value() < 0, 0, share)
    return [(pixel, 1 - share), (pixel + 1, share)]


def linear_ratio(node: Node, dim: int) -> int | None:
    """The power of two by which a linear resize stretches a dimension, if it does so evenly."""
    is_even = "upsample" in node.op and "linear" in node.op and not node.args["align_corners"]
    return ratio if is_even and (ratio := exact_ratio(node, dim)) != 1 else None


def _cubic_taps(at: Value) -> list[tuple[Value, Value]]:
    def near(distance: Value) -> Value:
        return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1

    def far(distance: Value) -> Value:
        return ((distance * _CUBIC - 5 * _CUBIC) * distance + 8 * _CUBIC) * distance - 4 * _CUBIC

    below = fn.floor(at)
    share = at - below
    weights = (far(share + 1), near(share), near(1 - share), far(2 - share))
    return [(fn.maximum(below.to(torch.int32) + step, 0), weight) for step, weight in enumerate(weights, start=-1)]


def _interpolation(taps_at: Callable[[Value], list[tuple[Value, Value]]]) -> Lowering:
    """`taps_at` gives the pixels around a coordinate in the source, each with its weight."""

    def blend(site: Site, position: tuple[Index, ...]) -> Value:
        node, dim = site.node, len(position)
        if dim == len(node.shape):
            return site.read(node.source, position)
        size, stretched = node.source.shape[dim], node.shape[dim]
        scale = scales_of(node)[dim - 2]
        at = site.position[dim].value().to(torch.promote_types(node.dtype, torch.float32))
        if node.args["align_corners"]:
            at = at * ((size - 1) / (stretched - 1) if stretched > 1 else 0)
        else:
            at = (at + 0.5) * (1 / scale if scale else size / stretched) - 0.5
        taps = _phased_taps(site, dim) or taps_at(at)
        pixels = [(site.index(fn.minimum(pixel, size - 1), size), weight) for pixel, weight in taps]
        return _total([blend(site, (*position, pixel)) * weight for pixel, weight in pixels], node.dtype)

    return _window(lambda site: blend(site, site.position[:2]), lambda node: ())


def _im2col(site: Site) -> Value:
    """The rows count channels and taps, and the columns count windows."""
    node, width = site.node, site.node.source.shape[-1]
    window, strides, paddings, dilations = (
        geometry(node, name, 2) for name in ("kernel_size", "stride", "padding", "dilation")
    )
    across = (width + 2 * paddings[1] - dilations[1] * (window[1] - 1) - 1) // strides[1] + 1
    channel, *tap = unflatten(site.position[-2], [node.source.shape[-3], *window])
    place = unflatten(site.position[-1], [node.shape[-1] // across, across])
    return _read(site, tap_guards(node, place, tap), 0, (*site.position[:-2], channel))


def _depthwise(site: Site) -> Value:
    node = site.node
    weight, bias = node.args["weight"], node.args["bias"]
    batch, channel = site.position[:2]
    leading = (batch, channel // (node.shape[1] // node.source.shape[1]))
    values = [
        _read(site, guards, 0, leading) * site.read(weight, (channel, ZERO, *(ZERO + step for step in tap)))
        for tap, guards in _taps(site, weight.shape[2:])
    ]
    return _total(values + ([site.read(bias, (channel,))] if bias else []), node.dtype)


def _window(emit: Callable[[Site], Value], size: Callable[[Node], Sequence[int]]) -> Lowering:
    def refusal(node: Node) -> str | None:
        if not node.dtype.is_floating_point:
            return "it is used on integers"
        return f"its window has over {MOST_TAPS} elements" if math.prod(size(node)) > MOST_TAPS else None

    return Lowering("window", emit, refusal)


def _pool(emit: Callable[[Site, int], Value], rank: int) -> Lowering:
    return _window(lambda site: emit(site, rank), lambda node: geometry(node, "kernel_size", rank))


def _adaptive_pool(emit: Callable[[Site, int], Value], rank: int) -> Lowering:
    return _window(lambda site: emit(site, rank), lambda node: _adaptive_window(node, rank))


WINDOWS: dict[str, Lowering] = {
    **{f"aten.max_pool{rank}d.default": _pool(_max_pool, rank) for rank in (2, 3)},
    **{f"aten.avg_pool{rank}d.default": _pool(_average_pool, rank) for rank in (2, 3)},
    **{f"aten._adaptive_avg_pool{rank}d.default": _adaptive_pool(_adaptive_average_pool, rank) for rank in (2, 3)},
    "nbtune.adaptive_max_pool2d": _adaptive_pool(_adaptive_max_pool, 2),
    POOL_BACKWARD: _window(_max_pool_backward, lambda node: node.args["taps"]),
    "aten.upsample_linear1d.default": _interpolation(_linear_taps),
    "aten.upsample_bilinear2d.default": _interpolation(_linear_taps),
    "aten.upsample_trilinear3d.default": _interpolation(_linear_taps),
    "aten.upsample_bicubic2d.default": _interpolation(_cubic_taps),
    "aten.im2col.default": Lowering("map", _im2col),
    DEPTHWISE: _window(_depthwise, lambda node: node.args["weight"].shape[2:]),
}
