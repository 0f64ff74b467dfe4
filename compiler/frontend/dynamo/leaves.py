"""`requires_grad_()` on an activation, as `enable_input_require_grads()` calls it for reentrant checkpoints.

Dynamo would end the graph there. Unless someone can see that tensor's gradient, the call may be left out.
"""

from __future__ import annotations

from torch import Tensor, fx

from compiler.capture.fx_graphs import example_value

_MARK = "nbtune_leaf"


def mark_leaf(node: fx.Node) -> bool:
    """False if it is no activation, or the call would raise."""
    value, inputs = example_value(node), node.graph.find_nodes(op="placeholder")
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    if any(value is example_value(each) for each in inputs):
        return False
    node.meta[_MARK] = node.meta.get(_MARK) or not value.requires_grad
    return True


def would_show(graph: fx.Graph) -> bool:
    """Whether a result needs a gradient in eager only."""
    reached: set[fx.Node] = set()
    for node in graph.nodes:
        if node.meta.get(_MARK) or not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    results = map(example_value, reached.intersection(graph.output_node().all_input_nodes))
    return any(isinstance(each, Tensor) and each.is_floating_point() and not each.requires_grad for each in results)
