"""Each node's phase, by what it depends on: nothing, the weights, a call's arguments, or gradients."""

import torch

from compiler.ir.aten import is_random
from compiler.ir.graph import Graph, Node
from compiler.ir.narrow_ops import UNPACK_INT4
from compiler.lowering.ops.table import kind_of

CONSTANT, PREPARE, RUN, BACKWARD = range(4)
"""Indices into `compiler.fusion.plan.Phase`."""
_PHASE_OF_ROLE = {"constant": CONSTANT, "weight": PREPARE, "state": RUN, "argument": RUN, "gradient": BACKWARD}


def has_effect(node: Node) -> bool:
    return is_random(node) or (node.result is None and node.op != "getitem")


def is_narrow(node: Node) -> bool:
    """Whether it is a matrix of one-byte numbers, as a quantized weight is."""
    return node.is_tensor and node.dtype.itemsize == 1 and node.dtype != torch.bool and len(node.shape) > 1


def phases_of(graph: Graph) -> dict[Node, int]:
    phase = {node: _PHASE_OF_ROLE[node.args["role"]] for node in graph.inputs}

    def is_narrow_weight(node: Node) -> bool:
        return is_narrow(node) and (phase[node] == PREPARE or (phase[node] == CONSTANT and node.op == "input"))

    for node in graph.nodes:
        earliest = BACKWARD if node.op == "nbtune.recall" else RUN if has_effect(node) else CONSTANT
        if node.op == UNPACK_INT4 or (kind_of(node) == "pointwise" and any(map(is_narrow_weight, node.operands))):
            earliest = RUN  # Folded, the weight would be kept wide.
        phase[node] = max([earliest, *(phase[operand] for operand in node.operands)])
    if graph.has_backward:
        _postpone(graph, phase)
    return phase


def _postpone(graph: Graph, phase: dict[Node, int]) -> None:
    """Moves what only the backward pass needs into it, except reductions, whose results are cheap to keep."""
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        if phase[node] < BACKWARD and (node in needed or has_effect(node) or kind_of(node) == "reduction"):
            needed.update([node, *node.operands])
    for node in graph.nodes:
        if node.op == "getitem":
            phase[node] = phase[node.source]
        elif node not in needed and phase[node] != CONSTANT:
            phase[node] = BACKWARD
