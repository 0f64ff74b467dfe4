"""Takes out the random draws on the CPU that nothing reads, as LayerDrop makes. A CUDA graph cannot hold them."""

from compiler.ir.aten import is_random
from compiler.ir.graph import Graph, Node


def without_unread_draws(graph: Graph) -> tuple[Graph, list[Node]]:
    """Each call must still make those draws, to leave the generator as eager does.

    If one of the CPU's draws is read or has an operand, all stay, since their order matters.
    """
    drawn = [node for node in graph.nodes if is_random(node) and _is_on_cpu(node)]
    read = {*graph.outputs, *(operand for node in graph.nodes for operand in node.operands)} if drawn else set()
    if not drawn or any(node.operands or node in read for node in drawn):
        return graph, []
    return Graph(graph.inputs, [node for node in graph.nodes if node not in drawn], graph.outputs), drawn


def _is_on_cpu(node: Node) -> bool:
    return (node if node.is_tensor else node.operands[0]).type.device == "cpu"
