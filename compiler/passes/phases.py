"""What each node depends on: nothing, the weights, or a call's arguments."""

from compiler.graph import Graph, Node
from compiler.ops.aten import is_random

CONSTANT, PREPARE, RUN = range(3)
_PHASE_OF_ROLE = {"constant": CONSTANT, "weight": PREPARE, "state": RUN, "argument": RUN}


def has_effect(node: Node) -> bool:
    return is_random(node) or (node.result is None and node.op != "getitem")


def phases_of(graph: Graph) -> dict[Node, int]:
    phase = {node: _PHASE_OF_ROLE[node.args["role"]] for node in graph.inputs}
    for node in graph.nodes:
        phase[node] = RUN if has_effect(node) else max((phase[operand] for operand in node.operands), default=CONSTANT)
    return phase
