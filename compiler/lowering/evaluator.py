"""Turns a kernel's graph into expressions: the value of any node at any position."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from compiler.ir.graph import Graph, Node, post_order
from compiler.lowering.index import Index, Position, broadcast, from_value, weighted_sum
from compiler.lowering.memory import Guard, Guards, holds, load, mask_for, needed, statement
from compiler.lowering.ops.reductions import Row
from compiler.lowering.ops.table import LOWERINGS
from compiler.lowering.value import HALVES, Number, Value, apply, walk, where

_Key = tuple[Node, Position, Guards]


class Evaluator:
    """Builds each value once, from the lowerings of the op table."""

    def __init__(self, graph: Graph, index_type: torch.dtype) -> None:
        self.index_type = index_type
        self.pointers = {node: f"in{number}" for number, node in enumerate(graph.inputs)}
        self.row: Row | None = None
        self.positions: Mapping[Node, Position] = {}
        """The position of the anchor's tile in each node of the epilogue."""
        self._values: dict[_Key, Value] = {}
        self._rounded = _feeding_steps(graph)

    def provide(self, node: Node, value: Value) -> None:
        """Supplies a value that the anchor computed itself, at the node's epilogue position."""
        self._values[node, self.positions[node], ()] = self._finish(node, value)

    def value(self, node: Node, position: Position, guards: Guards = ()) -> Value:
        wanted = self._key(node, position, guards)
        for key in post_order(wanted, lambda key: reversed(self._plain_reads(*key)), self._values):
            self._values[key] = self._compute(*key)
        return self._values[wanted]

    def _key(self, node: Node, position: Position, guards: Guards) -> _Key:
        """The cache key of a read. Fusion guarantees that an epilogue node is read only at its own position."""
        return (node, self.positions[node], ()) if node in self.positions else (node, position, guards)

    def _plain_reads(self, node: Node, position: Position, guards: Guards) -> list[_Key]:
        lowering = LOWERINGS.get(node.op)
        if lowering and lowering.pull:
            return [self._key(node.source, lowering.pull(node, position), guards)]
        operands = node.operands if lowering and lowering.kind == "pointwise" else []
        return [self._key(operand, broadcast(position, operand.shape), guards) for operand in operands]

    def _compute(self, node: Node, position: Position, guards: Guards) -> Value:
        if node in self.pointers:
            return load(self.pointers[node], node.dtype, weighted_sum(position, node.type.strides), guards).widened()
        emit, site = LOWERINGS[node.op].emit, Site(self, node, position, guards)
        assert emit is not None, f"{node.op} must be provided by its anchor"
        return self._finish(node, site.checked(emit(site)))

    def _finish(self, node: Node, value: Value) -> Value:
        if node in self._rounded:
            return value.to(node.dtype).widened()
        is_half = node.dtype in HALVES
        if value.is_half == is_half:
            return value
        return replace(apply("{0}", value) if value.number is None else value, is_half=is_half)


@dataclass(frozen=True)
class Site:
    """The context of a lowering: one node at one position."""

    evaluator: Evaluator
    node: Node
    position: Position
    guards: Guards
    _looked_up: list[Value] = field(default_factory=list)

    @property
    def row(self) -> Row:
        assert self.evaluator.row is not None
        return self.evaluator.row

    def read(
        self, operand: Node, position: Position, guards: Iterable[Guard] = (), dtype: torch.dtype | None = None
    ) -> Value:
        """An operand's value. Where a guard fails, no memory is read and the value means nothing."""
        value = self.evaluator.value(operand, position, self.guards + needed(guards))
        if dtype is None or dtype == operand.dtype:
            return value
        value = value.to(dtype).widened()
        return replace(apply("{0}", value), is_half=False) if value.is_half and dtype not in HALVES else value

    def read_or(self, operand: Node, position: Position, guards: Sequence[Guard], outside: Number) -> Value:
        """An operand's value, and `outside` where a guard fails."""
        value, inside = self.read(operand, position, guards), holds(guards)
        return value if inside is None else where(inside, value, outside)

    def operand(self, operand: Node, dtype: torch.dtype | None = None) -> Value:
        """An operand's value at this position, broadcast."""
        return self.read(operand, broadcast(self.position, operand.shape), dtype=dtype)

    def index(self, value: Value, size: int) -> Index:
        """An index from a computed value that is known to lie in `range(size)`."""
        wide = self.evaluator.index_type
        return from_value(value if value.dtype == wide == torch.int32 else value.to(wide), size)

    def lookup(self, indices: Node, position: Position, size: int, wrap: bool = False) -> Index:
        """Loads an index from a tensor. One that is out of range fails a device assertion, as in eager."""
        bounds = [indices.args[name] for name in ("min", "max")] if indices.op == "aten.clamp.default" else [None]
        if all(type(bound) is int and 0 <= bound < size for bound in bounds):  # A loop that asserts is not pipelined.
            return self.index(self.read(indices, position), size)
        value = self.read(indices, position).to(torch.int64)
        value = where(value < 0, value + size, value) if wrap else value
        valid = (value >= 0) & (value < size)
        active = mask_for(self.guards, value.axes)
        check = statement('tl.device_assert({0}, "index out of range")', valid if active is None else valid | ~active)
        self._looked_up.append(replace(apply("{0}", where(valid, value, 0), check), axes=value.axes))
        return self.index(self._looked_up[-1], size)

    def checked(self, result: Value) -> Value:
        """Keeps the bounds checks alive even where the result ignores the index, as with a table of one row."""
        used = set(walk([result])) if self._looked_up else set()
        for index in self._looked_up:
            result = result if index in used else where(index >= 0, result, 0)
        return result


def _feeding_steps(graph: Graph) -> set[Node]:
    """The 16-bit nodes that feed a comparison or the like. They are rounded, where others stay in float32."""
    feeding: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in feeding or (node.op in LOWERINGS and LOWERINGS[node.op].is_step(node)):
            feeding.update(node.operands)
    return {node for node in feeding if node.dtype in HALVES}
