"""Moves to the GPU the CPU arguments that a graph only copies there, such as a timestep. A CUDA graph cannot."""

from __future__ import annotations

from compiler.ir.aten import is_view
from compiler.ir.graph import Graph, Node
from compiler.lowering.ops.table import LOWERINGS

_TRANSFER = "aten._to_copy.default"


def with_arguments_on(device: str, graph: Graph) -> Graph:
    """The graph with such arguments on `device`. A call copies its arguments in anyway, so the transfer is free."""
    hosted = [node for node in graph.inputs if node.args["role"] == "argument" and node.type.device != device]
    users = graph.users() if hosted else {}
    moved = {node for argument in hosted for node in _only_sent(argument, device, users, graph.outputs)}
    return graph.moved(device, moved) if moved else graph


def _only_sent(argument: Node, device: str, users: dict[Node, list[Node]], outputs: list[Node]) -> list[Node]:
    """The argument with its views and casts, or nothing if one of them is used on the host."""
    found = [argument]
    for node in found:
        if node in outputs:
            return []
        for user in users[node]:
            if not user.is_tensor:
                return []
            if user.type.device != device and (is_view(user) or user.op == _TRANSFER):
                found.append(user)
            elif user.type.device != device or not (user.op == _TRANSFER or user.op in LOWERINGS):
                return []
    return found if users[argument] else []
