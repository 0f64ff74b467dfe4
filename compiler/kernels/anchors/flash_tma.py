"""How flash attention describes a head's keys and values to TMA."""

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
