"""Follows an anchor's position forward through the ops of its epilogue.

A node's *home* is the position in it whose value the kernel has at hand, as after a transposed product `(n, m)`.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from compiler.ir.graph import Node
from compiler.lowering.index import ZERO, Position, along
from compiler.lowering.ops.reductions import Row
from compiler.lowering.ops.table import LOWERINGS
from compiler.lowering.value import Axis


def axes_of(shape: Iterable[int]) -> list[Axis]:
    return [Axis(f"d{dim}", size) for dim, size in enumerate(shape)]


@lru_cache(maxsize=4096)
def anywhere(shape: tuple[int, ...]) -> Position:
    """A position with a variable of its own for each dimension."""
    return tuple(map(along, axes_of(shape)))


def follow(node: Node, homes: Mapping[Node, Position], row: Row | None = None) -> Position | None:
    """The position in `node` that goes with its operands' homes, or None where it has no single one."""
    lowering = LOWERINGS[node.op]
    if lowering.push:
        return lowering.push(node, homes[node.source])
    if lowering.kind == "reduction" and row:
        if node.shape == row.shape:
            return row.position
        kept = [
            (dim, index)
            for dim, index in enumerate(row.position)
            if len(node.shape) == len(row.shape) or dim not in row.dims
        ]
        return tuple(ZERO if dim in row.dims else index for dim, index in kept)
    if lowering.kind != "pointwise":
        return None
    for operand in node.operands:
        if operand in homes and operand.type.numel == node.type.numel:
            return (ZERO,) * (len(node.shape) - len(operand.shape)) + homes[operand]
    return row.position if row and node.shape == row.shape else None


def spread_homes(nodes: Iterable[Node], seeds: Mapping[Node, Position], row: Row | None = None) -> dict[Node, Position]:
    homes = dict(seeds)
    for node in nodes:
        follows = node not in homes and any(operand in homes for operand in node.operands)
        if follows and (home := follow(node, homes, row)) is not None:
            homes[node] = home
    return homes
