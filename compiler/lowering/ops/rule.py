"""The row type of the op table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from compiler.ir.graph import Node
from compiler.lowering.index import Position
from compiler.lowering.value import Value

if TYPE_CHECKING:
    from compiler.lowering.evaluator import Site

Kind = Literal[
    "view", "map", "pointwise", "window", "reduction", "matmul", "convolution", "grouped", "attention", "bags"
]
PositionMap = Callable[[Node, Position], Position]


@dataclass(frozen=True)
class Lowering:
    kind: Kind
    """A `view` reads one element of one tensor, and a `map` one element of whichever tensor its position
    or its data selects. `pointwise` ops broadcast. Each other kind anchors a kernel."""
    emit: Callable[[Site], Value] | None = None
    """The op's value at one position. GEMMs and attention are computed by their anchors instead."""
    refusal: Callable[[Node], str | None] = lambda node: None
    """Why this use of the op is left to ATen, if it is."""
    pull: PositionMap | None = None
    """For a view: from a position in the result to the one in its source."""
    push: PositionMap | None = None
    """The inverse, where the view is one-to-one. It lets an epilogue continue through the view."""
    is_step: Callable[[Node], bool] = lambda node: False
    """Whether the op is a step function, like `floor`, so that its operands must be rounded exactly as in eager."""
    cost: int = 1
    """The rough cost of recomputing the op, in additions."""
    row_dims: Callable[[Node], list[int]] | None = None
    """For a reduction: the dimensions of its source that make up a row."""
    needs_whole_row: bool = False
    """For a reduction: whether one tile must cover a row, as for a scan."""
