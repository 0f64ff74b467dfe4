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
        above[node].update(*(above[each] | written[_memory(each)] for each in operands))
        if operands and _writes(node):
            written[_memory(operands[0])] |= above[node]
            last_write[_memory(operands[0])] = number
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    found: dict[fx.Node, list[fx.Node]] = {}
    for node in sorted(chosen, key=lambda node: (max(numbers[node], last_write.get(_memory(node), 0)), numbers[node])):
        found[node] = [each for each in found if each in above[node] or each in written[_memory(node)]]
    return found


def _memory(node: fx.Node) -> Hashable:
    with contextlib.suppress(RuntimeError):  # A tensor under `vmap` has none.
        if isinstance(value := example_value(node), Tensor):
            return StorageWeakRef(value.untyped_storage())
    return node


def _writes(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    is_in_place = name.startswith(("__i", "__setitem")) if name.startswith("__") else name.endswith("_")
    return node.op.startswith("call") and (is_in_place or node.target in _WRITING_OPERATORS)
