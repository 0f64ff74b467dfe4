"""A model's own `torch.autograd.Function`. Dynamo traces its backward at once, and with gradients turned off."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo import variables
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.ctx_manager import GradModeVariable, WithExitFunctionVariable
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch._dynamo.variables.lists import BaseListVariable
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._functorch.autograd_function import autograd_function_apply

from compiler.capture.fx_graphs import example_value
from compiler.capture.origins import is_users
from compiler.frontend.dynamo.hooks_private import Hook, callee, leave_to_python
from compiler.support.torch_private import sets_grad_mode

_UNDER_NO_GRAD = "nbtune_under_no_grad"
_DATA = (
    variables.ConstantVariable,
    variables.TensorVariable,
    variables.SymNodeVariable,
    variables.ConstDictVariable,
    BaseListVariable,
)
_OWN = (variables.AutogradFunctionContextVariable, variables.TensorVariable)
_DRAWS = re.compile(r"(rand\w*|\w*dropout\w*|bernoulli|normal|uniform|exponential|multinomial|poisson)_?")
_LIBRARIES = ("math", "numpy", "torch")


class CustomFunctionRules:
    """Leave a function to Python where its backward may do otherwise than it did when traced."""

    def __init__(self) -> None:
        self._in_backward = False
        self._objection: str | None = None

    def hooks(self) -> list[Hook]:
        return [
            (AutogradFunctionApplyVariable, "call_function", self._apply),
            (AutogradFunctionApplyVariable, "trace_backward_graph", self._trace_backward),
            (AutogradFunctionVariable, "call_apply", self._call_apply),
            (InstructionTranslatorBase, "step", self._step),
            (InstructionTranslatorBase, "call_function", self._call),
            (SubgraphTracer, "create_node", self._add_node),
        ]

    def _apply(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._objection = None
        return original(*args, **kwargs)

    def _trace_backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._in_backward = True
        try:
            return original(*args, **kwargs)
        finally:
            self._in_backward = False

    def _call_apply(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._in_backward:
            self._objection = "Its backward applies another, whose own backward the tracer would lose."
        return original(*args, **kwargs)

    def _step(self, original: Callable[..., Any], tx: Any) -> Any:
        if tx.instruction_pointer is None or tx.output.current_tracer.parent is None:
            return original(tx)
        instruction = tx.instructions[tx.instruction_pointer]
        if instruction.argval == "set_materialize_grads":
            self._objection = "Its backward may be given None, where the tracer gives it zeros."
        is_outside = self._in_backward and is_users(tx.f_code.co_filename) and _loads_from_outside(tx, instruction)
        goes_on = original(tx)
        if is_outside and isinstance(tx.stack[-1], _DATA):
            self._objection = (
                f"Its backward reads `{instruction.argval}`, which may have changed by then. Keep it on ctx."
            )
        return goes_on

    def _call(self, original: Callable[..., Any], tx: Any, fn: Any, *rest: Any) -> Any:
        if self._in_backward and callee(fn) is torch.is_grad_enabled and is_users(tx.f_code.co_filename):
            self._objection = "Its backward asks whether gradients are enabled, which is not known until then."
        return original(tx, fn, *rest)

    def _add_node(
        self, original: Callable[..., Any], tracer: Any, op: str, target: Any, *rest: Any, **more: Any
    ) -> Any:
        if target is autograd_function_apply:
            forward = tracer.output_graph.nn_modules[rest[0][0].target]
            if reason := self._objection or _in_place_objection(forward):
                leave_to_python("Custom autograd function", reason)
        if self._in_backward and op != "placeholder" and _DRAWS.fullmatch(str(getattr(target, "__name__", target))):
            self._objection = "Its backward draws random numbers, which no check could repeat."
        node = original(tracer, op, target, *rest, **more)
        if self._in_backward and _is_under_no_grad(tracer.output_graph.current_tx):
            node.meta[_UNDER_NO_GRAD] = True
        return node


def _loads_from_outside(tx: Any, instruction: Any) -> bool:
    """Whether it loads a global, a variable of an enclosing function, or an attribute of an older object."""
    if instruction.opname == "LOAD_DEREF":
        return tx.symbolic_locals[instruction.argval].source is not None
    if instruction.opname != "LOAD_ATTR" or isinstance(owner := tx.stack[-1].realize(), _OWN):
        return instruction.opname == "LOAD_GLOBAL"
    if isinstance(owner, variables.PythonModuleVariable):
        return owner.value.__name__.partition(".")[0] not in _LIBRARIES
    return owner.source is not None


def _in_place_objection(forward: fx.GraphModule) -> str | None:
    """Torch 2.11 returns a tensor that was written to in place twice over, and then loses its gradient."""
    results: list[fx.Node] = []
    fx.node.map_arg(forward.graph.output_node().args[0][0], results.append)  # type: ignore[index]
    is_repeated = len({id(example_value(node)) for node in results}) < len(results)
    return (
        "Its forward works in place, which the tracer gets wrong. Have it return a new tensor." if is_repeated else None
    )


def _is_under_no_grad(tx: Any) -> bool:
    """By the innermost block that sets the mode. Dynamo records none while gradients are off anyway."""
    while tx is not None:
        for each in reversed(tx.stack):
            if type(each) is WithExitFunctionVariable and type(each.ctx) is GradModeVariable:
                return not each.ctx.target_values[0]
        tx = getattr(tx, "parent", None)
    return False


def make_backwards_differentiable(module: fx.GraphModule) -> None:
    """Dynamo has each turn gradients off, so `create_graph=True` would take what it computes for a constant."""
    for node in module.graph.find_nodes(op="call_function", target=autograd_function_apply):
        _follow_grad_mode(module.get_submodule(str(node.all_input_nodes[1].target)))  # type: ignore[arg-type]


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
