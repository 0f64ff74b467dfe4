"""Applies our rules on custom autograd functions to the frames that `torch.compile` traces for our backend."""

import functools
from typing import Any

from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch._functorch.autograd_function import autograd_function_apply

from compiler.frontend.dynamo.custom_functions_private import CustomFunctionRules
from compiler.frontend.dynamo.hooks_private import hooked

_IS_OURS = "nbtune_is_ours"  # Set on the speculation log, which outlasts a frame's restarts.


def retrace_custom_functions(module: fx.GraphModule) -> None:
    """Have Dynamo start the frame over, once, if its graph has any. Only while it is calling the backend."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    log = InstructionTranslator.current_tx().speculation_log
    if hasattr(log, _IS_OURS) or not any(node.target is autograd_function_apply for g in graphs for node in g.nodes):
        return
    _install_hook()
    log.clear()
    setattr(log, _IS_OURS, True)
    raise TensorifyScalarRestartAnalysis  # The one restart that Dynamo takes from a backend.


@functools.cache
def _install_hook() -> None:
    """It stays, and other backends' traces pass through it."""
    original = AutogradFunctionApplyVariable.call_function

    def call_function(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        with hooked(CustomFunctionRules().hooks() if hasattr(tx.speculation_log, _IS_OURS) else ()):
            return original(variable, tx, *args, **kwargs)

    AutogradFunctionApplyVariable.call_function = call_function  # type: ignore[method-assign, assignment]
