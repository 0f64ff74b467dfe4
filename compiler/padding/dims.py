"""Where the true elements of a padded tensor lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from compiler.ir.graph import Node
from compiler.ir.sizes import Extent

PARTS = "parts"

Dim = tuple[Extent, ...]
"""A dimension's true size as factors, outermost first, each of which is padded on its own.

With one factor it is *compact*: the true elements come first. A reshape of [batch, length] to one dimension leaves two,
and so moves nothing.
"""


@dataclass(frozen=True)
class Padded:
    """A node of the static graph."""

    node: Node
    dims: Sequence[Any]
    """A `Dim` for each dimension. For an op with several results, a list of those for each."""

    @property
    def rank(self) -> int:
        return len(self.dims)


def compact_dims(result: Any) -> list[Any]:
    """For a node's symbolic `result`."""
    if isinstance(result, tuple):
        return list(map(compact_dims, result))
    return [] if result is None else [(size,) for size in result.shape]


def parts(values: Sequence[Padded | Exception | None]) -> Padded:
    """Stands for an op with several results, where a rule has computed each on its own.

    In place of a result that it cannot compute, it gives what to raise if the graph uses that one.
    """
    return Padded(Node(PARTS, {PARTS: tuple(values)}, None), [])
