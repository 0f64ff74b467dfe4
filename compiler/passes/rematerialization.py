"""Has the backward pass recompute cheap activations, where one earlier tensor is less to keep than they are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from compiler.ir.graph import Graph, Node
from compiler.ir.options import Switches
from compiler.lowering.ops.table import LOWERINGS, kind_of, refusal
from compiler.passes.builder import without_dead_nodes
from compiler.passes.phases import BACKWARD, RUN, has_effect, phases_of

_FUSIBLE = ("view", "map", "pointwise", "reduction")
_SMALL = 4  # An operand with this many times fewer elements, such as a row's statistics, is simply kept.
_WORTH_A_PASS = 2 << 20  # Bytes. A GEMM's operand must be written again, which a small one does not repay.
_MOST_COST = 160  # About that of a GELU that is written out.


def rematerialize(graph: Graph, device: str, switches: Switches) -> Graph:
    analysis = _Analysis(graph, device)
    recomputed = {node for root, wanted in analysis.wanted.items() for node in analysis.best(root, wanted)}
    if not recomputed or not switches.use("rematerialization"):
        return graph
    nodes: list[Node] = []
    copies = {node: node for node in graph.inputs}
    again: dict[Node, Node] = {}

    def recalled(node: Node) -> Node:
        if node not in again:
            if node in recomputed or analysis.is_view(node):
                again[node] = node.with_operands(recalled)
            else:
                again[node] = Node("nbtune.recall", {"source": copies[node]}, replace(node.type), node.origin)
            nodes.append(again[node])
        return again[node]

    def for_backward(node: Node) -> Node:
        return recalled(node) if analysis.base(node) in recomputed else copies[node]

    for node in graph.nodes:
        # The mask is then made from what a norm's gradient reads anyway, and not from the copy that a GEMM needs.
        own = _before_relu(node) if node.op == "aten.le.Scalar" and node.source in recomputed else node
        copies[node] = own.with_operands(for_backward if analysis.phase[node] == BACKWARD else copies.__getitem__)
        nodes.append(copies[node])
    return without_dead_nodes(Graph(graph.inputs, nodes, [copies[node] for node in graph.outputs]))


def _before_relu(mask: Node) -> Node:
    is_of_relu = mask.source.op == "aten.relu.default" and mask.args["other"] == 0
    return mask.with_operands(lambda relu: relu.source) if is_of_relu else mask


class _Analysis:
    """A root is what a family of pointwise ops has as its only large operand."""

    def __init__(self, graph: Graph, device: str) -> None:
        self._device, self.phase = device, phases_of(graph)
        read, stored = self._reads(graph)
        self._kept = {node for node in stored if node.type.nbytes < _WORTH_A_PASS}
        self._root: dict[Node, Node] = {}
        for node in graph.nodes:
            if self.phase[node] == RUN and kind_of(node) == "pointwise" and node not in self._kept:
                large = [each for each in map(self.base, node.operands) if self._is_large(each, node)]
                roots = {self._root.get(each, each) for each in large}
                if len(roots) == 1 and not (has_effect(node) or refusal(node, device)):
                    self._root[node] = roots.pop()
        self._kept |= read.keys() - self._root.keys()
        self.wanted: dict[Node, list[Node]] = defaultdict(list)
        """By their root, the activations that the backward pass reads and could recompute."""
        for node in filter(self._root.__contains__, read):
            self.wanted[self._root[node]].append(node)

    def is_view(self, node: Node) -> bool:
        is_marker = node.op in ("input", "nbtune.restride", "nbtune.recall")
        return not is_marker and kind_of(node) == "view" and not refusal(node, self._device)

    def base(self, node: Node) -> Node:
        while self.is_view(node):
            node = node.source
        return node

    def best(self, root: Node, wanted: list[Node]) -> Iterable[Node]:
        """The nodes to recompute: those after the smallest tensor that all of `wanted` come from."""
        best: dict[Node, None] = {}
        least = sum(node.type.nbytes for node in wanted)
        for start in (*self._after(root, root, wanted), root):
            nodes = self._after(start, root, wanted)
            reaches_root = start is not root and any(root in map(self.base, node.operands) for node in nodes)
            nbytes = 0 if start in self._kept or start.op == "input" else start.type.nbytes
            if nbytes < least and not reaches_root and sum(LOWERINGS[node.op].cost for node in nodes) <= _MOST_COST:
                best, least = nodes, nbytes
        return best

    def _after(self, start: Node, root: Node, wanted: list[Node]) -> dict[Node, None]:
        found: dict[Node, None] = {}
        pending = list(wanted)
        while pending:
            if (node := pending.pop()) is not start and node not in found and self._root.get(node) is root:
                found[node] = None
                pending += map(self.base, node.operands)
        return found

    def _is_large(self, operand: Node, node: Node) -> bool:
        return self.phase[operand] == RUN and _SMALL * operand.type.numel > node.type.numel

    def _reads(self, graph: Graph) -> tuple[Mapping[Node, None], set[Node]]:
        """What the backward pass reads of the forward's, and which of that a GEMM or a library needs in memory."""
        read: dict[Node, None] = {}
        kept: set[Node] = set()
        for node in (node for node in graph.nodes if self.phase[node] == BACKWARD and not self.is_view(node)):
            bases = [each for each in map(self.base, node.operands) if self.phase[each] == RUN]
            read |= dict.fromkeys(bases)
            is_fused = kind_of(node) in _FUSIBLE and node.op != "nbtune.restride" and not refusal(node, self._device)
            kept.update(() if is_fused and node.op != "nbtune.recall" else bases)
        return read, kept
