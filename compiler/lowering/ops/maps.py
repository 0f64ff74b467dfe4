"""Data movement: views, cat, padding and nearest upsampling. They become index arithmetic in their consumers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import memory_order
from compiler.lowering import functions as fn
from compiler.lowering.index import Position, broadcast, flatten, replaced, unflatten, weighted_sum
from compiler.lowering.memory import Guard, holds
from compiler.lowering.ops.rule import Lowering, PositionMap
from compiler.lowering.value import Value, constant, where

if TYPE_CHECKING:
    from compiler.lowering.evaluator import Site

_MOST_PIECES = 64


def view(pull: PositionMap, push: PositionMap | None = None) -> Lowering:
    def emit(site: Site) -> Value:
        return site.read(site.node.source, pull(site.node, site.position))

    return Lowering("view", emit, pull=pull, push=push, cost=0)


def _unpermute(node: Node, position: Position) -> Position:
    return tuple(position[node.args["dims"].index(dim)] for dim in range(len(position)))


def _slice(node: Node, position: Position) -> Position:
    dim = node.args["dim"]
    return replaced(position, dim, position[dim] * node.args["step"] + node.args["start"])


def _roll(direction: int) -> PositionMap:
    def move(node: Node, position: Position) -> Position:
        for shift, dim in zip(node.args["shifts"], node.args["dims"], strict=True):
            position = replaced(position, dim, (position[dim] + direction * shift) % node.shape[dim])
        return position

    return move


def _flip(node: Node, position: Position) -> Position:
    for dim in node.args["dims"] if position else ():
        position = replaced(position, dim, position[dim] * -1 + (node.shape[dim] - 1))
    return position


def _repeat(node: Node, position: Position) -> Position:
    shape = node.source.shape
    return tuple(index % size for index, size in zip(broadcast(position, shape), shape, strict=True))


def _strided(node: Node, position: Position) -> Position:
    offset = weighted_sum(position, node.args["strides"]) + node.args["offset"]
    return unflatten(offset, node.source.shape, memory_order(node.args["source_strides"]))


def _cat(site: Site) -> Value:
    dim, pieces = site.node.args["dim"], site.node.args["tensors"]
    result = None
    for piece, end in zip(pieces, itertools.accumulate(piece.shape[dim] for piece in pieces), strict=True):
        guard = Guard(site.position[dim] - (end - piece.shape[dim]), piece.shape[dim])
        if not guard.never_holds:
            value, inside = site.read(piece, replaced(site.position, dim, guard.index), [guard]), holds([guard])
            result = value if result is None or inside is None else where(inside, value, result)
    return result or constant(0, site.node.dtype)


def _slice_scatter(site: Site) -> Value:
    args = site.node.args
    dim, part = args["dim"], args["src"]
    distance = site.position[dim] - args["start"]
    guards = [Guard(distance // args["step"], part.shape[dim]), Guard(distance % args["step"], 1)]
    value, inside = site.read(part, replaced(site.position, dim, guards[0].index), guards), holds(guards)
    return value if inside is None else where(inside, value, site.read(args["self"], site.position))


def _unpadded(site: Site, padding: list[int]) -> Position:
    before = [0] * (len(site.position) - len(padding) // 2) + padding[-2::-2]
    return tuple(index - width for index, width in zip(site.position, before, strict=True))


def _constant_pad(site: Site) -> Value:
    source = site.node.source
    position = _unpadded(site, site.node.args["pad"])
    guards = [Guard(index, size) for index, size in zip(position, source.shape, strict=True)]
    if source.op == "aten.reshape.default":  # An index past the end would carry into the dimension before it.
        position = tuple(
            site.index(index.value(), size) if index.low >= 0 and index.high >= size else index
            for index, size in zip(position, source.shape, strict=True)
        )
    return site.read_or(source, position, guards, site.node.args["value"])


def _edge_pad(fold: Callable[[Value, int], Value]) -> Lowering:
    def emit(site: Site) -> Value:
        source = site.node.source
        position = tuple(
            index if index.low >= 0 and index.high < size else site.index(fold(index.value(), size - 1), size)
            for index, size in zip(_unpadded(site, site.node.args["padding"]), source.shape, strict=True)
        )
        return site.read(source, position)

    return Lowering("map", emit)


def scales_of(node: Node) -> list[float | None]:
    return [scale for name, scale in node.args.items() if name.startswith("scales")]


def exact_ratio(node: Node, dim: int) -> int | None:
    """The factor by which a dimension is stretched, if that is a power of two."""
    ratio, left = divmod(node.shape[dim], node.source.shape[dim])
    return ratio if not left and ratio & (ratio - 1) == 0 and scales_of(node)[dim - 2] in (None, ratio) else None


def resizes_unevenly(node: Node) -> bool:
    """Whether it is a nearest resize that computes its source's coordinates in floats."""
    return "upsample_nearest" in node.op and not all(exact_ratio(node, dim) for dim in range(2, len(node.shape)))


def _nearest(centre: float) -> Lowering:
    def emit(site: Site) -> Value:
        node, position = site.node, list(site.position)
        for dim, scale in enumerate(scales_of(node), start=2):
            size, stretched = node.source.shape[dim], node.shape[dim]
            if ratio := exact_ratio(node, dim):
                position[dim] //= ratio
            else:  # In float32, as eager does it: an exact ratio picks another pixel on a border.
                step = 1 / scale if scale else size / stretched
                picked = ((position[dim].value().to(torch.float32) + centre) * step).to(torch.int32)
                position[dim] = site.index(fn.minimum(picked, size - 1), size)
        return site.read(node.source, tuple(position))

    return Lowering("map", emit)


_REFLECT = _edge_pad(lambda index, last: last - fn.absolute(last - fn.absolute(index)))
_REPLICATE = _edge_pad(lambda index, last: fn.clamp(index, 0, last))

MAPS: dict[str, Lowering] = {
    "aten.reshape.default": view(
        lambda node, position: unflatten(flatten(position, node.shape), node.source.shape),
        lambda node, position: unflatten(flatten(position, node.source.shape), node.shape),
    ),
    "aten.permute.default": view(_unpermute, lambda node, position: tuple(position[dim] for dim in node.args["dims"])),
    "aten.roll.default": view(_roll(-1), _roll(1)),
    "aten.flip.default": view(_flip, _flip),
    "aten.expand.default": view(lambda node, position: broadcast(position, node.source.shape)),
    "aten.slice.Tensor": view(_slice),
    "aten.repeat.default": view(_repeat),
    "nbtune.restride": view(lambda node, position: position, lambda node, position: position),
    "nbtune.recall": view(lambda node, position: position),
    "nbtune.strided": view(_strided),
    "aten.cat.default": Lowering(
        "map", _cat, lambda node: f"it joins over {_MOST_PIECES} tensors" if len(node.operands) > _MOST_PIECES else None
    ),
    "aten.slice_scatter.default": Lowering("map", _slice_scatter),
    "aten.constant_pad_nd.default": Lowering("map", _constant_pad),
    **{f"aten.reflection_pad{rank}d.default": _REFLECT for rank in (1, 2, 3)},
    **{f"aten.replication_pad{rank}d.default": _REPLICATE for rank in (1, 2, 3)},
    **{f"aten.upsample_nearest{rank}d.default": _nearest(0.0) for rank in (1, 2, 3)},
    **{f"aten._upsample_nearest_exact{rank}d.default": _nearest(0.5) for rank in (1, 2, 3)},
}
