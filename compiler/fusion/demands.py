"""The layouts in which each kind of anchor needs its operands."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from compiler.ir.graph import Node
from compiler.ir.layout import (
    ALIGNMENT,
    SECTOR,
    Strides,
    channels_last,
    dense_strides,
    densified,
    resized,
    round_up,
    same_layout,
)
from compiler.ir.options import Switches
from compiler.lowering.ops.windows import DEPTHWISE

Accept = Callable[[Strides, int], bool]
"""Whether a reader can take an operand with these strides at this offset."""

_FEW_CHANNELS = 8  # Below this, channels-last offers no wide load.
_WIDE_ROW = 64  # Below this, padding adds too much.


class Demand(NamedTuple):
    """A node that must be whole in memory."""

    node: Node
    strides: Strides
    """The layout to store it in, if no existing buffer is acceptable."""
    accept: Accept


def exactly(node: Node, strides: Strides) -> Demand:
    return Demand(node, strides, _is_laid_out(node, strides))


def demands_of(kind: str, anchor: Node, natural: Strides | None, switches: Switches) -> Iterator[Demand]:
    """`natural` is the layout of the anchor's own result. All other operands can be read through any index map."""
    if kind == "matmul":
        for operand in anchor.operands[-2:]:
            yield _matrix(operand, operand is anchor.operands[-1], switches)
    elif kind == "gemv":
        yield _matrix(anchor.operands[-1], True, switches)
    elif kind == "grouped":
        rows, matrices, ends = anchor.operands
        yield from (exactly(rows, dense_strides(rows.shape)), _matrix(matrices, True, switches), exactly(ends, (1,)))
    elif kind == "convolution":
        is_last = anchor.source.shape[1] >= _FEW_CHANNELS and switches.use("channels_last")
        for operand in anchor.operands:
            padded = is_last and padded_shape(operand, 1, switches)
            shape = padded if padded and anchor.args["groups"] == 1 else operand.shape
            yield exactly(operand, channels_last(shape) if is_last else dense_strides(shape))
    elif anchor.op == DEPTHWISE and natural and natural[1] == 1 and switches.use("channels_last"):
        filters = anchor.args["weight"]
        yield exactly(filters, dense_strides(filters.shape, [*range(1, len(filters.shape)), 0]))
    elif kind == "aten":
        for operand in anchor.operands:
            traced = operand.type.strides
            yield Demand(operand, densified(operand.shape, traced), _is_laid_out(operand, traced))


def padded_shape(node: Node, dim: int, switches: Switches) -> list[int] | None:
    """The shape with one size rounded up to whole sectors, if that size is unaligned and worth it."""
    size = node.shape[dim]
    is_unaligned = size >= _WIDE_ROW and size * node.dtype.itemsize % ALIGNMENT != 0
    if is_unaligned and node.type.numel > size and switches.use("aligned_rows"):
        return resized(node.shape, dim, round_up(size, SECTOR // node.dtype.itemsize))
    return None


def has_wider_pixels(demand: Demand) -> Accept:
    """Accepts the channels-last layout that is asked for, with more channels in each pixel than the image has."""
    shape, itemsize = demand.node.shape, demand.node.dtype.itemsize

    def accept(strides: Strides, offset: int) -> bool:
        pixel = next((strides[dim] for dim in (*range(len(shape) - 1, 1, -1), 0) if shape[dim] > 1), shape[1])
        is_aligned = offset * itemsize % ALIGNMENT == pixel * itemsize % ALIGNMENT == 0
        is_last = demand.strides[1] == 1 and same_layout(shape, strides, channels_last(resized(shape, 1, pixel)))
        return is_aligned and is_last and pixel > shape[1]

    return accept


def _matrix(operand: Node, is_right: bool, switches: Switches) -> Demand:
    if len(operand.shape) == 2 and (padded := padded_shape(operand, -2 if is_right else -1, switches)):
        demand = exactly(operand, dense_strides(padded, (1, 0) if is_right else (0, 1)))
        across = dense_strides(operand.shape, (0, 1) if is_right else (1, 0))
        if max(across) * operand.dtype.itemsize % ALIGNMENT:
            return demand
        is_across = _is_laid_out(operand, across)  # Its rows the other way are aligned as they are.
        return demand._replace(accept=lambda *view: demand.accept(*view) or is_across(*view))
    return Demand(operand, dense_strides(operand.shape), _is_matrix(operand))


def _is_matrix(node: Node) -> Accept:
    def accept(strides: Strides, offset: int) -> bool:
        (rows, columns), (row_step, column_step) = node.shape[-2:], strides[-2:]
        return (column_step == 1 and row_step >= columns) or (row_step == 1 and column_step >= rows)

    return accept


def _is_laid_out(node: Node, wanted: Strides) -> Accept:
    def accept(strides: Strides, offset: int) -> bool:
        aligned = offset * node.dtype.itemsize % ALIGNMENT == 0
        return aligned and same_layout(node.shape, strides, wanted)

    return accept
