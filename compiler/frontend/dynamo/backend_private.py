"""Applies our rules on custom autograd functions when `torch.compile` traces for our backend."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable

from compiler.frontend.dynamo.custom_functions_private import CustomFunctionRules
from compiler.frontend.dynamo.hooks_private import hooked


def apply_rules_for(backend: Callable[..., Any]) -> None:
    """The hook stays, since a backend is called only once the trace is over. Other backends' traces pass through it."""
    original = AutogradFunctionApplyVariable.call_function

    def call_function(variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        with hooked(CustomFunctionRules().hooks() if _unwrapped(tx.output.compiler_fn) is backend else ()):
            return original(variable, tx, *args, **kwargs)

    AutogradFunctionApplyVariable.call_function = call_function  # type: ignore[method-assign, assignment]


def _unwrapped(backend: Any) -> Any:
    backend = innermost_backend(backend)
    if isinstance(splitter := getattr(backend, "__self__", None), DDPOptimizer):
        return _unwrapped(splitter.backend_compile_fn)
    return getattr(backend, "compiler_fn", backend)
