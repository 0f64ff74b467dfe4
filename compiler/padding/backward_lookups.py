"""The gradients of ops that fetch elements. Each goes back to where its element came from."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from compiler.ir.graph import Node, input_node
from compiler.ir.layout import resized
from compiler.ir.sizes import Extent
from compiler.padding.backward_windows import each_image, for_ranks
from compiler.padding.dims import Padded, compact_dims
from compiler.padding.padder import Padder, Rule, each
from compiler.padding.resizing import Axis, filter_taps, has_whole_ratio, nearest_places, resized_axes

Taps = list[tuple[Node, Node | None]]
"""Vectors of the places that were read along an axis, each with its weights."""


def _embedding(padder: Padder, node: Node, args: Any) -> Padded:
    """Where the uses of each row are counted, the padding uses a spare one."""
    padder.insist_fixed(node, args.padding_idx)
    gradient, indices = padder.compact(args.grad_output, [-1]), args.indices
    for axis in range(indices.rank):
        (gradient, indices), _ = padder.aligned([gradient, indices], [axis, axis])
    if not args.scale_grad_by_freq:
        return padder.same(node, args, grad_output=padder.masked(gradient, 0), indices=padder.masked(indices, 0))
    rows, width = padder.at(node.shape)
    spare = replace(node.type, shape=(rows + 1, width), strides=(width, 1))
    whole = padder.make(node.op, spare, [], gradient, padder.masked(indices, rows), rows + 1, args.padding_idx, True)
    return Padded(padder.build.slice(whole.node, 0, 0, rows), compact_dims(node.result))


def _sent_back(padder: Padder, gradient: Padded, axis: int, size: Extent, taps: Taps) -> Padded:
    """Along a compact axis, to one of the true `size`."""
    build, shape = padder.build, resized(gradient.node.shape, axis, padder.at(size))
    total = build.full(replace(gradient.node.type, shape=tuple(shape)), 0)
    for places, weights in taps:
        places = build.make("aten.clamp.default", places.shape, places.dtype, places, 0, shape[axis] - 1)
        term = build.binary("mul", gradient.node, padder.along(weights, axis, len(shape))) if weights else gradient.node
        term = padder.masked(replace(gradient, node=term), 0, [axis]).node
        total = build.make("aten.index_add.default", shape, total.dtype, total, axis, places, term)
    return Padded(total, [*gradient.dims[:axis], (size,), *gradient.dims[axis + 1 :]])


def _resizing(padder: Padder, node: Node, args: Any) -> Padded:
    if not padder.varies([node.shape[2:], node.source.shape[2:]]):
        return each_image(padder, node, args)
    forward = Node(node.op, node.args | {"grad_output": input_node(node.type)}, node.source.result)
    axes, gradient, build = resized_axes(padder, forward), padder.compact(args.grad_output), padder.build
    if "nearest" in node.op and all(has_whole_ratio(padder, axis) and padder.varies(axis) for axis in axes):
        return _of_blocks(padder, node, gradient.node)
    gradient = replace(gradient, node=build.widen(gradient.node))
    for place, axis in enumerate(axes, start=2):
        gradient = _sent_back(padder, gradient, place, axis[0], _read(padder, forward, axis, gradient.node.dtype))
    return replace(gradient, node=build.cast(gradient.node, node.dtype))


def _read(padder: Padder, forward: Node, axis: Axis, dtype: torch.dtype) -> Taps:
    if "nearest" in forward.op:
        return [(nearest_places(padder, forward, axis), None)]
    return list(filter_taps(padder, forward, axis, dtype))


def _of_blocks(padder: Padder, node: Node, gradient: Node) -> Padded:
    """By a whole ratio, each element has become a block of its own."""
    build, shape = padder.build, padder.at(node.shape)
    pairs = [(size, stretched // size) for size, stretched in zip(shape[2:], gradient.shape[2:], strict=True)]
    blocks = [*shape[:2], *(size for pair in pairs for size in pair)]
    total = build.reduce("aten.sum.dim_IntList", build.reshape(gradient, blocks), range(3, len(blocks), 2))
    return Padded(build.reshape(total, shape), compact_dims(node.result))


def _edge_pad(padder: Padder, node: Node, args: Any) -> Padded:
    build, rank, count = padder.build, len(node.shape), len(args.padding) // 2
    if not padder.varies([args.padding, node.shape[-count:]]):
        return each_image(padder, node, args)
    gradient = padder.compact(args.grad_output)
    gradient = replace(gradient, node=build.widen(gradient.node))
    for axis, before in zip(reversed(range(rank)), args.padding[::2], strict=False):
        places = padder.compute("sub", padder.build.arange(gradient.node.shape[axis], node.type.device), before)
        end: Any = node.shape[axis] - 1
        if "reflection" in node.op:
            places = build.unary("abs", places)
            end = padder.compute("add", padder.compute("mul", places, -1), end * 2)
        gradient = _sent_back(
            padder, gradient, axis, node.shape[axis], [(padder.compute("minimum", places, end), None)]
        )
    return replace(gradient, node=build.cast(gradient.node, node.dtype))


def _unfold(padder: Padder, node: Node, args: Any) -> Padded:
    padder.insist_fixed(node, args.size, args.step)
    return padder.same(node, args, grad_in=padder.cleared(args.grad_in))


def _diagonal(padder: Padder, node: Node, args: Any) -> Padded:
    padder.insist_fixed(node, args.offset)
    return padder.same(node, args, grad_output=padder.cleared(args.grad_output))


LOOKUP_RULES: dict[str, Rule] = {
    **each("embedding_dense_backward", _embedding),
    **for_ranks("upsample_nearest{}_backward _upsample_nearest_exact{}_backward", "123", _resizing),
    **each("upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward", _resizing),
    **each("upsample_bicubic2d_backward", _resizing),
    **for_ranks("reflection_pad{}_backward replication_pad{}_backward", "123", _edge_pad),
    **each("unfold_backward", _unfold),
    **each("diagonal_backward", _diagonal),
}
