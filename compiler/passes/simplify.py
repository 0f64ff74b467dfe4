"""Runs the rewrites."""

from collections import defaultdict
from dataclasses import replace

from compiler.graph import Graph, Node
from compiler.layout import densified
from compiler.ops.aten import is_random
from compiler.ops.table import refusal
from compiler.options import Switches
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.folding import fold_batch_norms
from compiler.passes.heads import align_heads
from compiler.passes.masks import MASK_REWRITES
from compiler.passes.products import PRODUCT_REWRITES
from compiler.passes.projections import regroup_projections
from compiler.passes.reductions import REDUCTION_REWRITES
from compiler.passes.views import VIEW_REWRITES

REWRITES: dict[str, list[Rewrite]] = defaultdict(list)
for _table in (VIEW_REWRITES, REDUCTION_REWRITES, PRODUCT_REWRITES, MASK_REWRITES):
    for _op, _rewrites in _table.items():
        REWRITES[_op] += _rewrites


def simplify(graph: Graph, device: str, switches: Switches, frozen: bool) -> Graph:
    def rewritten(graph: Graph, replacements: dict[Node, Rewrite]) -> Graph:
        return Builder(device, switches, REWRITES).rebuild(graph, replacements) if replacements else graph

    graph = Builder(device, switches, REWRITES).rebuild(_pin_layouts(graph, device))
    graph = rewritten(graph, fold_batch_norms(graph, switches, frozen))
    graph = rewritten(graph, align_heads(graph, switches))
    graph = rewritten(graph, regroup_projections(graph, device, switches))
    graph.verify()
    return graph


def _pin_layouts(graph: Graph, device: str) -> Graph:
    """Layouts are ours to choose, but for outputs and the operands of ops that may stay in ATen."""
    nodes: list[Node] = []
    copies = {node: node for node in graph.inputs}

    def pinned(node: Node, strides: tuple[int, ...]) -> Node:
        args = {"source": copies[node], "strides": list(strides)}
        nodes.append(Node("nbtune.restride", args, replace(node.type, strides=strides), node.origin))
        return nodes[-1]

    for node in graph.nodes:
        may_be_rewritten = node.op in REWRITES or (isinstance(node.result, tuple) and not is_random(node))
        if may_be_rewritten or not refusal(node, device):
            copies[node] = node.with_operands(copies.__getitem__)
        else:
            copies[node] = node.with_operands(lambda operand: pinned(operand, operand.type.strides))
        nodes.append(copies[node])
    outputs = [pinned(output, densified(output.shape, output.type.strides)) for output in graph.outputs]
    return Graph(graph.inputs, nodes, outputs)
