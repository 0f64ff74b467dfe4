"""Propagates an anchor's position forward through the ops of its epilogue.

If a GEMM's tile is at `(m, n)` and its result is transposed, the kernel holds the transpose's value at `(n, m)`.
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
def symbolic_position(shape: tuple[int, ...]) -> Position:
    """A position with one free variable for each dimension."""
    return tuple(map(along, axes_of(shape)))


def propagate(node: Node, positions: Mapping[Node, Position], row: Row | None = None) -> Position | None:
    """The position in `node` that corresponds to its operands' positions, or None if it is not unique."""
    lowering = LOWERINGS[node.op]
    if lowering.push:
        return lowering.push(node, positions[node.source])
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
        if operand in positions and operand.type.numel == node.type.numel:
            return (ZERO,) * (len(node.shape) - len(operand.shape)) + positions[operand]
    return row.position if row and node.shape == row.shape else None


def propagate_all(nodes: Iterable[Node], seeds: Mapping[Node, Position], row: Row | None) -> dict[Node, Position]:
    positions = dict(seeds)
    for node in nodes:
        follows = node not in positions and any(operand in positions for operand in node.operands)
        if follows and (position := propagate(node, positions, row)) is not None:
            positions[node] = position
    return positions
