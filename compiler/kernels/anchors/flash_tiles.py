"""The matrices of flash attention: how a tile is described to TMA, and how float32 ones are split for tensor cores."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.ir.graph import Node
from compiler.ir.layout import ALIGNMENT
from compiler.kernels.source import Descriptor
from compiler.kernels.writer import Writer
from compiler.lowering.index import Index, Position, along, weighted_sum
from compiler.lowering.ops.table import LOWERINGS
from compiler.lowering.value import Axis

_MOST_TMA_DIMS = 5
_LARGEST_TF32 = (2 - 2.0**-10) * 2.0**127
_LOW_SCALE = 2.0**10  # Keeps the low part of a tiny number from being subnormal, and cannot make it overflow.


@dataclass(frozen=True)
class HeadMatrix:
    """One head's keys or values as TMA sees them: a matrix with a row for each key, at some outer coordinates."""

    base: Node
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    outer: Position

    def load(self, writer: Writer, starts: tuple[str, str], block: tuple[int, int]) -> str:
        """What lies past the matrix is read as zeros."""
        descriptor = Descriptor(self.shape, self.strides, (*[1] * len(self.outer), *block))
        name = writer.describe(writer.evaluator.pointers[self.base], descriptor)
        coordinates = ", ".join([*(writer.emit(index.value()) for index in self.outer), *starts])
        return f"tl.reshape({name}.load([{coordinates}]), {block})"


def head_matrix(operand: Node, head: Position, is_transposed: bool) -> HeadMatrix | None:
    """Follows views to a tensor in memory. None if there is none, or if TMA cannot address it."""
    sides = [Axis(name, size) for name, size in zip("xy", operand.shape[-2:], strict=True)]
    node, position = operand, (*head, *map(along, sides))
    while node.op != "input":
        if (pull := LOWERINGS[node.op].pull) is None:
            return None
        node, position = node.source, pull(node, position)
    offset = weighted_sum(position, node.type.strides)
    rows, columns = sides[::-1] if is_transposed else sides
    steps = {atom.axis: factor for atom, factor in offset.terms}
    outer = sorted((term for term in offset.terms if term[0].axis not in sides), key=lambda term: -term[1])
    if offset.offset or any(atom.low or atom.value().axes & set(sides) for atom, _ in outer):
        return None
    strides = (*(factor for _, factor in outer), steps.get(rows, 0))
    is_aligned = all(stride > 0 and stride * node.dtype.itemsize % ALIGNMENT == 0 for stride in strides)
    if not is_aligned or node.args["alignment"] != ALIGNMENT or steps.get(columns) != 1:
        return None
    shape = (*(atom.high + 1 for atom, _ in outer), rows.size, columns.size)
    coordinates = tuple(Index(((atom, 1),)) for atom, _ in outer)
    return HeadMatrix(node, shape, (*strides, 1), coordinates) if len(shape) <= _MOST_TMA_DIMS else None


def split_tf32(writer: Writer, tile: str, is_bounded: bool = False) -> tuple[str, str]:
    """A float32 tile as its nearest TF32, and the scaled rest. Only the rest is ever infinite or NaN.

    The high part of an infinity is its sign, so that no product of parts is NaN unless that of the wholes is.
    """
    high, low, finite = writer.fresh_name("high"), writer.fresh_name("low"), tile
    if not is_bounded:
        limit = f'tl.where(tl.abs({tile}) < float("inf"), {_LARGEST_TF32}, 1.0)'
        writer.line(f"{high}_limit = {limit}")
        finite = f"tl.maximum(tl.minimum({tile}, {high}_limit), -{high}_limit)"
    writer.line(f"{high} = (({finite}.to(tl.int32, bitcast=True) + 4096) & -8192).to(tl.float32, bitcast=True)")
    writer.line(f"{low} = ({tile} - {high}) * {_LOW_SCALE}")
    return high, low


def dot_tf32x3(left: tuple[str, str], right: tuple[str, str]) -> str:
    """The product of two split tiles. The small terms come first, since tensor cores truncate as they add."""
    (left_high, left_low), (right_high, right_low), precision = left, right, 'input_precision="tf32"'
    small = f"tl.dot({left_high}, {right_low}, tl.dot({left_low}, {right_high}, {precision}), {precision})"
    return f"tl.dot({left_high}, {right_high}, {small} * {1 / _LOW_SCALE}, {precision})"
