"""Small questions about, and copies of, the graphs that Dynamo hands over."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from compiler.support.torch_private import pytree, sets_grad_mode


def example_value(node: Any) -> Any:
    """The fake tensor that Dynamo computed for a node. A constant stands for itself."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def traced_value(node: Any) -> Any:
    """The same for a node of a graph that was traced to ATen ops."""
    return node.meta["val"] if isinstance(node, fx.Node) else node


def producer_of(node: fx.Node) -> fx.Node:
    """The op that makes it: the node itself, unless it picks one of several results."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def output_values(graph: fx.GraphModule) -> list[Any]:
    outputs: Any = graph.graph.output_node().args[0]
    return list(map(example_value, outputs))


def returned_inputs(graph: fx.GraphModule) -> dict[int, int]:
    """For each output that is one of the inputs itself, that input's position."""
    fakes = map(example_value, graph.graph.find_nodes(op="placeholder"))
    places = {id(fake): place for place, fake in enumerate(fakes) if isinstance(fake, Tensor)}
    return {number: places[id(fake)] for number, fake in enumerate(output_values(graph)) if id(fake) in places}


def copied(module: fx.GraphModule) -> fx.GraphModule:
    """Its nodes are its own, and share their metadata's values with the original's."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph)


def without_grad_switches(module: fx.GraphModule) -> fx.GraphModule:
    """For inference. The end of a `no_grad` block would turn gradients on."""
    if not any(map(sets_grad_mode, module.graph.nodes)):
        return module
    copy = copied(module)
    for node in filter(sets_grad_mode, list(copy.graph.nodes)):
        copy.graph.erase_node(node)
    copy.recompile()
    return copy


def dtypes_in(module: fx.GraphModule) -> set[torch.dtype]:
    values = pytree.tree_leaves([example_value(node) for node in module.graph.nodes])
    return {value.dtype for value in values if isinstance(value, Tensor)}


def structure_of(module: fx.GraphModule) -> Hashable:
    """Equal for graphs that run the same ops in inference, whatever their inputs are called."""
    nodes = [node for node in module.graph.nodes if not sets_grad_mode(node)]
    numbers = {node: f"%{number}" for number, node in enumerate(nodes)}

    def described(node: fx.Node) -> Any:
        if node.op == "get_attr":
            found = getattr(module, str(node.target), None)
            return structure_of(found) if isinstance(found, fx.GraphModule) else object()
        operands = repr(fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__))
        return node.op, None if node.op == "placeholder" else node.target, operands

    return tuple(map(described, nodes))
