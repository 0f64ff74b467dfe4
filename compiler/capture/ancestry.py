"""Which nodes of a graph of torch calls are made from which, writes in place included."""

from __future__ import annotations

import contextlib
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable

from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from compiler.capture.fx_graphs import example_value

_WRITING_OPERATORS = (operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow)


def ancestry(graph: fx.Graph, chosen: Collection[fx.Node]) -> dict[fx.Node, list[fx.Node]]:
    """For each of `chosen`, the others that its last value is made from. Both are in the order of those values."""
    above: dict[fx.Node, set[fx.Node]] = {}
    written: dict[Hashable, set[fx.Node]] = defaultdict(set)
    last_write: dict[Hashable, int] = {}
    for number, node in enumerate(graph.nodes):
        operands = node.all_input_nodes
        above[node] = {each for each in operands if each in chosen}
        above[node].update(*(above[each] | written[memory_of(each)] for each in operands))
        if operands and writes(node.op, node.target):
            written[memory_of(operands[0])] |= above[node]
            last_write[memory_of(operands[0])] = number
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    found: dict[fx.Node, list[fx.Node]] = {}
    for node in sorted(
        chosen, key=lambda node: (max(numbers[node], last_write.get(memory_of(node), 0)), numbers[node])
    ):
        found[node] = [each for each in found if each in above[node] or each in written[memory_of(node)]]
    return found


def memory_of(node: fx.Node) -> Hashable:
    with contextlib.suppress(RuntimeError):  # A tensor under `vmap` has none.
        if isinstance(value := example_value(node), Tensor):
            return StorageWeakRef(value.untyped_storage())
    return node


def writes(op: str, target: object) -> bool:
    """Whether such a node writes to its first operand."""
    name = str(getattr(target, "__name__", target)).partition(".")[0]
    is_in_place = name.startswith(("__i", "__setitem")) if name.startswith("__") else name.endswith("_")
    return op.startswith("call") and (is_in_place or target in _WRITING_OPERATORS)
