"""Guesses how a tensor will lie in memory. Fusion decides that later, so a wrong guess may only cost speed."""

from compiler.ir.graph import Node
from compiler.ir.layout import Strides, channels_last
from compiler.ir.options import Switches
from compiler.lowering.index import ZERO, Position, broadcast, replaced, weighted_sum
from compiler.lowering.ops.table import CONVOLUTION, LOWERINGS

_LONGEST_CHAIN = 64


def likely_strides(node: Node, switches: Switches) -> Strides:
    """Follows the first element, and its neighbour along each dimension, back to the tensor that sets the layout."""
    origin = (ZERO,) * len(node.shape)
    positions = [origin, *(replaced(origin, dim, ZERO + int(size > 1)) for dim, size in enumerate(node.shape))]
    for _ in range(_LONGEST_CHAIN):
        if (earlier := _follow(node, positions)) is None:
            break
        node, positions = earlier
    is_channels_last = node.op == CONVOLUTION and "channels_last" not in switches.disabled
    strides = channels_last(node.shape) if is_channels_last else node.type.strides
    first, *neighbours = (weighted_sum(position, strides).offset for position in positions)
    return tuple(abs(offset - first) for offset in neighbours)


def _follow(node: Node, positions: list[Position]) -> tuple[Node, list[Position]] | None:
    """The operand whose layout a node takes on, and the same positions in it."""
    lowering = LOWERINGS.get(node.op)
    if not lowering or node.op == "aten.layer_norm.default":
        return None
    if lowering.pull:
        return node.source, [lowering.pull(node, position) for position in positions]
    for operand in node.operands:
        if lowering.kind == "pointwise" and operand.type.numel == node.type.numel:
            return operand, [broadcast(position, operand.shape) for position in positions]
        if lowering.kind in ("map", "window", "reduction") and len(operand.shape) == len(node.shape):
            return operand, positions
    return None
