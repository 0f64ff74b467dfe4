"""The gradients of convolutions and pools. A gradient of zero in the padding sends nothing back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from compiler.ir.geometry import per_axis
from compiler.ir.graph import Node
from compiler.ir.sizes import Extent
from compiler.padding.dims import Padded, compact_dims
from compiler.padding.padder import Padder, Rule, changed, each, tensors_of


def _spatial_rank(node: Node) -> int:
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in node.op)


def _convolution(padder: Padder, node: Node, args: Any) -> Padded:
    """Zeros past the input's end are what eager pads it with."""
    fixed = [args.stride, args.padding, args.dilation, args.output_padding, args.groups, args.weight.dims[2:]]
    fixed += [args.weight.dims[:2]] if args.groups != 1 else []
    padder.insist_fixed(node, fixed)
    return padder.same(node, args, **{name: padder.cleared(x) for name, x in tensors_of(args).items()})


def _check_window(padder: Padder, node: Node, args: Any) -> None:
    padder.insist_fixed(node, args.kernel_size, args.stride, args.padding, getattr(args, "dilation", 1))


def _max_pool(padder: Padder, node: Node, args: Any) -> Padded:
    """An index counts the true elements of a plane."""
    _check_window(padder, node, args)
    indices = padder.cleared(args.indices)
    plane = padder.joined(node.shape[-_spatial_rank(node) :])
    indices = replace(indices, node=padder.position_in(plane, indices.node))
    gradient = padder.cleared(args.grad_output)
    return padder.same(node, args, grad_output=gradient, self=padder.compact(args.self), indices=indices)


def _average_pool(padder: Padder, node: Node, args: Any) -> Padded:
    """Where a window's divisor depends on the input's end, the gradient is divided beforehand."""
    _check_window(padder, node, args)
    build, rank, gradient = padder.build, _spatial_rank(node), padder.compact(args.grad_output)
    is_whole = args.divisor_override or not (args.ceil_mode or (any(args.padding) and not args.count_include_pad))
    if not is_whole and padder.padded_axes(args.self, range(-rank, 0)):
        shares = build.widen(gradient.node)
        sizes, steps, edges = (
            per_axis(each, rank) for each in (args.kernel_size, args.stride or args.kernel_size, args.padding)
        )
        for axis in range(-rank, 0):
            start = padder.compute("mul", padder.build.arange(shares.shape[axis], node.type.device), steps[axis])
            start = padder.compute("sub", start, edges[axis])
            end = node.shape[axis] + edges[axis] * args.count_include_pad
            stop = padder.compute("minimum", padder.compute("add", start, sizes[axis]), end)
            count = padder.compute(
                "sub", stop, start if args.count_include_pad else padder.compute("maximum", start, 0)
            )
            shares = padder.compute("div", shares, padder.along(build.cast(count, shares.dtype), axis, gradient.rank))
        gradient, args = replace(gradient, node=build.cast(shares, node.dtype)), changed(args, {"divisor_override": 1})
    return padder.same(node, args, grad_output=padder.masked(gradient, 0), self=padder.compact(args.self))


def _adaptive_average_pool(padder: Padder, node: Node, args: Any) -> Padded:
    axes, build = range(-_spatial_rank(node), 0), padder.build
    if not padder.padded_axes(args.self, axes) or padder.padded_axes(args.grad_output, axes):
        return each_image(padder, node, args)
    gradient = build.widen(padder.compact(args.grad_output).node)
    for axis in axes:
        gradient = _spread(padder, gradient, axis % len(node.shape), node.shape[axis])
    return Padded(build.cast(gradient, node.dtype), compact_dims(node.result))


def _spread(padder: Padder, gradient: Node, axis: int, size: Extent) -> Node:
    """Shares each window's gradient among its elements, along one axis."""
    build, shape, device = padder.build, list(gradient.shape), gradient.type.device
    count, rank = shape[axis], len(shape) + 1
    scaled = padder.compute("mul", padder.along(padder.build.arange(count, device), axis, rank), size)
    start = padder.compute("floor_divide", scaled, count)
    stop = padder.compute("floor_divide", padder.compute("add", scaled, size + (count - 1)), count)
    places = padder.along(padder.build.arange(padder.at(size), device), axis + 1, rank)
    is_inside = padder.compute("logical_and", padder.compute("ge", places, start), padder.compute("lt", places, stop))
    shares = build.reshape(gradient, [*shape[: axis + 1], 1, *shape[axis + 1 :]])
    shares = padder.compute("div", shares, build.cast(padder.compute("sub", stop, start), shares.dtype))
    total = build.reduce("aten.sum.dim_IntList", padder.where(is_inside, shares, 0), [axis])
    return build.reshape(total, [*shape[:axis], padder.at(size), *shape[axis + 1 :]])


def each_image(padder: Padder, node: Node, args: Any) -> Padded:
    """For an op that mixes no images or channels, if nothing else is padded."""
    rank = _spatial_rank(node)
    padder.insist_fixed(node, node.shape[-rank:], node.source.shape[-rank:], getattr(args, "padding", 0))
    return padder.same(node, args, **{name: padder.cleared(x) for name, x in tensors_of(args).items()})


def for_ranks(names: str, ranks: str, rule: Rule) -> dict[str, Rule]:
    return each(" ".join(name.format(f"{rank}d") for name in names.split() for rank in ranks), rule)


WINDOW_RULES: dict[str, Rule] = {
    **each("convolution_backward", _convolution),
    **for_ranks("max_pool{}_with_indices_backward", "23", _max_pool),
    **for_ranks("avg_pool{}_backward", "23", _average_pool),
    **for_ranks("_adaptive_avg_pool{}_backward", "23", _adaptive_average_pool),
    **for_ranks("adaptive_max_pool{}_backward", "23", each_image),
}
