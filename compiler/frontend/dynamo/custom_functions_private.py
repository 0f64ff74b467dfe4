"""A model's own `torch.autograd.Function`, of which Dynamo makes a forward and a backward subgraph."""

from typing import Any

import torch
from torch import fx
from torch._dynamo.variables.ctx_manager import GradModeVariable, WithExitFunctionVariable
from torch._functorch.autograd_function import autograd_function_apply

from compiler.capture.fx_graphs import example_value
from compiler.frontend.dynamo.hooks_private import leave_to_python
from compiler.support.torch_private import sets_grad_mode

_UNDER_NO_GRAD = "nbtune_under_no_grad"


def mark_if_under_no_grad(tracer: Any, node: fx.Node) -> None:
    if tracer.parent is not None and _is_under_no_grad(tracer.output_graph.current_tx):
        node.meta[_UNDER_NO_GRAD] = True


def check_custom_function(tracer: Any, target: Any, operands: list[fx.Node]) -> None:
    """Torch 2.11 returns a tensor that was written to in place twice over, and then loses its gradient."""
    if target is not autograd_function_apply:
        return
    results: list[fx.Node] = []
    fx.node.map_arg(tracer.output_graph.nn_modules[operands[0].target].graph.output_node().args[0][0], results.append)
    if len({id(example_value(node)) for node in results}) < len(results):
        leave_to_python(
            "Custom autograd function",
            "Its forward works in place, which the tracer gets wrong. Have it return a new tensor.",
        )


def make_backwards_differentiable(module: fx.GraphModule) -> None:
    """Dynamo has each turn gradients off, so `create_graph=True` would take what it computes for a constant."""
    for each in (each for each in module.modules() if isinstance(each, fx.GraphModule)):
        for node in each.graph.find_nodes(op="call_function", target=autograd_function_apply):
            _follow_grad_mode(each.get_submodule(str(node.all_input_nodes[1].target)))  # type: ignore[arg-type]


def _follow_grad_mode(backward: fx.GraphModule) -> None:
    graph = backward.graph
    if not (switches := list(filter(sets_grad_mode, graph.nodes))):
        return
    constant = [node for node in graph.nodes if node.op.startswith("call") and node.meta.get(_UNDER_NO_GRAD)]
    with graph.inserting_before(switches[0]):
        creates_graph = graph.call_function(torch.is_grad_enabled)
    for node in (node for node in switches if not node.args[0] or node is switches[-1]):
        node.args = (creates_graph,)
    for node in set(constant).difference(switches):
        for inserting, mode in ((graph.inserting_before, False), (graph.inserting_after, creates_graph)):
            with inserting(node):
                graph.call_function(switches[0].target, (mode,))
    backward.recompile()


def _is_under_no_grad(tx: Any) -> bool:
    """By the innermost block that sets the mode. Dynamo records none while gradients are off anyway."""
    while tx is not None:
        for each in reversed(tx.stack):
            if type(each) is WithExitFunctionVariable and type(each.ctx) is GradModeVariable:
                return not each.ctx.target_values[0]
        tx = getattr(tx, "parent", None)
    return False
