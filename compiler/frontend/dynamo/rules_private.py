"""Where Dynamo's reading of Python is not Python's. Each such thing is guarded, or left to Python by a graph break."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import random
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor, fx, nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph, SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, misc, user_defined
from torch._dynamo.variables import builder as variable_builder
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import WrapperUserFunctionVariable

from compiler.capture.fx_graphs import example_value
from compiler.capture.origins import is_users
from compiler.capture.writing_ops import objection, writing_overload
from compiler.frontend.dynamo import leaves, loops_private
from compiler.frontend.dynamo.changes_private import Changes
from compiler.frontend.dynamo.custom_functions_private import CustomFunctionRules
from compiler.frontend.dynamo.hooks_private import (
    MISS,
    Hook,
    as_variable,
    callee,
    hooked,
    is_within_except,
    leave_to_python,
    method_name,
)
from compiler.frontend.dynamo.logs_private import Logs
from compiler.frontend.dynamo.real_calls_private import call_cached, call_pure_method, set_up
from compiler.frontend.dynamo.trace import GraphBreak, Trace
from compiler.frontend.libraries import is_pure_method, is_triton_kernel, is_triton_launch, set_up_test
from compiler.support.source_files import is_installed

OPTIMIZERS = os.path.dirname(torch.optim.__file__) + os.sep
"""Dynamo sets up an optimiser's state for real while it traces, and changes its options."""

_RANGE_ITERATOR, _LONGEST_RANGE = type(iter(range(0))), 1000
_NUMPY_SCALARS = (numpy.float64, numpy.int64, numpy.bool_)  # Python's own numbers hold these exactly.
_IS_COMPILING = (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch._dynamo.is_compiling)
_AUTOGRAD_STATE = frozenset(
    """is_grad_enabled set_grad_enabled enable_grad is_inference_mode_enabled is_inference inference_mode requires_grad
    requires_grad_ grad_fn grad is_leaf needs_input_grad retain_grad register_hook""".split()  # noqa: SIM905
)
_TENSOR_STATE = ("requires_grad", "grad_fn", "grad", "is_leaf", "needs_input_grad")
_LEAF = "An activation is made to require a gradient, and autograd must see that."
_FUSED_LAYERS = (nn.MultiheadAttention.forward.__code__, nn.TransformerEncoderLayer.forward.__code__)


class Rules:
    """For one trace.

    Args:
        tells_compiling: Whether the user's own code finds `is_compiling()` true. It does not in eager.
        traces_numpy: Whether NumPy's work on constants may become torch's. A check against the Python must follow.
        any_grad_mode: Whether a trace with gradients enabled also serves without, if the Python does not look.
        fast_paths: Whether torch's attention layers may take the way that they keep for when gradients are disabled.
    """

    settings: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    defers_warnings = defers_logs = skips_leaves = True

    def __init__(
        self,
        tells_compiling: bool = False,
        traces_numpy: bool = False,
        any_grad_mode: bool = False,
        fast_paths: bool = True,
    ) -> None:
        self.trace = Trace()
        self._logs = Logs(self.trace, self.defers_logs, self.defers_warnings)
        self._tells_compiling, self._traces_numpy, self._fast_paths = tells_compiling, traces_numpy, fast_paths
        self._trains = not any_grad_mode and torch.is_grad_enabled()
        self._any_grad_mode = any_grad_mode and torch.is_grad_enabled()
        self._functions: dict[FunctionType, None] = {}
        self._variable_nodes: set[fx.Node] = set()
        """Those that depend on an input."""
        self._conversions: dict[int, Any] = {}
        self._has_skipped_leaf = False

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Dynamo's own lock is held, so no other thread traces meanwhile."""
        hooks: list[Hook] = [
            (InstructionTranslatorBase, "step", self.step),
            (InstructionTranslatorBase, "call_function", self.call),
            (InstructionTranslatorBase, "maybe_has_backedge", self.is_held_by_loop),
            (VariableBuilder, "__call__", self.wrap),
            (variable_builder, "is_parameter_freezing", lambda original: False),  # That setting is Inductor's.
            (SubgraphTracer, "create_node", self.add_node),
            (OutputGraph, "compile_subgraph", self.finish),
            (WrapperUserFunctionVariable, "call_function", functools.partial(call_cached, self.trace.assumptions)),
            (misc.LoggingLoggerVariable, "call_method", self._logs.call_method),
            (misc.RandomVariable, "call_method", _refuse_python_random),
            (user_defined, "call_random_fn", _refuse_python_random),
            *CustomFunctionRules().hooks(),
        ]
        with hooked(hooks):
            yield
        found = enumerate(map(id, self.trace.inputs))
        self.trace.conversions = {place: self._conversions[key] for place, key in found if key in self._conversions}
        self._variable_nodes.clear()

    def step(self, original: Callable[..., Any], tx: Any) -> Any:
        if tx.instruction_pointer == 0:
            if tx.parent is None:  # Dynamo may start over.
                self.trace.warnings.clear()
                self.trace.logs.clear()
                self._has_skipped_leaf = False
            self._enter_function(tx)
        if tx.instruction_pointer is not None:
            name = tx.instructions[tx.instruction_pointer].argval
            if type(name) is str and name in _AUTOGRAD_STATE and not _is_plumbing(tx.f_code):
                self.trace.reads_grad_mode = True
                if self._has_skipped_leaf and name in _TENSOR_STATE:
                    leave_to_python("requires_grad_", _LEAF)
        return original(tx)

    def call(self, original: Callable[..., Any], tx: Any, fn: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        function = callee(fn)
        if (
            function is not None
            and is_pure_method(function)
            and (result := call_pure_method(self.trace.assumptions, tx, fn, args, kwargs))
        ):
            return tx.push(result)
        if (is_done := set_up_test(function)) and len(args) == 1:
            set_up(tx, function, args[0], is_done)
        if method_name(fn) in ("register_hook", "retain_grad"):
            leave_to_python(
                "Gradient hook",
                "Autograd must see this tensor, so the graph ends at it. Remove the hook when it is not needed.",
            )
        if method_name(fn) == "requires_grad_" and self._skips_leaf(tx, fn.obj, [*args, *kwargs.values()]):
            return tx.push(fn.obj)
        if torch.is_grad_enabled() and _is_reentrant_checkpoint(fn, kwargs):
            leave_to_python("Reentrant checkpoint", "It has its own rules for gradients. Pass use_reentrant=False.")
        answer = self.answer(tx, function, args, kwargs)
        return original(tx, fn, args, kwargs) if answer is MISS else tx.push(as_variable(tx, answer))

    def is_held_by_loop(self, original: Callable[..., Any], tx: Any) -> bool:
        """Whether a graph break here leaves the whole frame to Python."""
        return original(tx)

    def answer(self, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that Dynamo is not to trace, or `MISS`."""
        if function is torch.is_grad_enabled and not _is_plumbing(tx.f_code):
            self.trace.reads_grad_mode = True
        file = tx.f_code.co_filename
        if any(function is each for each in _IS_COMPILING) and is_users(file) and not is_installed(file):
            self.trace.asks_if_compiling = True
            return self._tells_compiling
        if isinstance(function, FunctionType) and function.__code__.co_filename.startswith(OPTIMIZERS):
            leave_to_python(
                "Optimiser", "It runs as torch's own. To compile it, call a plain step() after loss.backward()."
            )
        if function is random.random:  # Torch 2.11 would call it an unknown extension.
            _refuse_python_random()
        if function is torch.backends.mha.get_fastpath_enabled and not self._fast_paths and tx.f_code in _FUSED_LAYERS:
            return False
        if (answer := self._logs.answer(tx, function, args, kwargs)) is not MISS:
            return answer
        if function is os.getenv and args and args[0].is_python_constant():
            self._assume_variable(args[0].as_python_constant())
        is_arithmetic = isinstance(function, numpy.ufunc) or function is numpy.prod
        if is_arithmetic and not kwargs and all(each.is_python_constant() for each in args):
            with contextlib.suppress(Exception):
                result = function(*(each.as_python_constant() for each in args))
                return result.item() if type(result) in _NUMPY_SCALARS else MISS
        return MISS

    def wrap(self, original: Callable[..., Any], builder: Any, value: Any) -> Any:
        if type(value) in _NUMPY_SCALARS:
            install_guard(builder.source.make_guard(GuardBuilder.EQUALS_MATCH))
            return ConstantVariable.create(value.item(), source=builder.source)
        # Dynamo would make the array writable, and mark the optimiser's state.
        is_protected = issubclass(type(value), torch.optim.Optimizer) or (
            type(value) is numpy.ndarray and not value.flags.writeable
        )
        is_protected |= is_triton_kernel(value)  # It would put the launch into the graph.
        # It would list all the numbers to come.
        is_protected |= type(value) is _RANGE_ITERATOR and operator.length_hint(value) > _LONGEST_RANGE
        if is_protected and value not in builder.tx.output.side_effects:
            return builder.wrap_user_defined(value)
        return original(builder, value)

    def add_node(self, original: Callable[..., Any], tracer: Any, op: str, target: Any, *rest: Any, **more: Any) -> Any:
        operands: list[fx.Node] = []
        fx.node.map_arg(rest[:2], operands.append)
        is_variable = op == "placeholder" or not self._variable_nodes.isdisjoint(operands)
        if op != "placeholder":
            self.check_op(target, is_variable)
            self.trace.catches |= op.startswith("call") and is_within_except(tracer.output_graph.current_tx)
        if writing_overload(target):
            self.check_writing_op(target, *fx.node.map_arg(rest[:2], example_value))
        node = original(tracer, op, target, *rest, **more)
        if is_variable:
            self._variable_nodes.add(node)
        return node

    def check_op(self, target: Any, is_variable: bool) -> None:
        if type(target).__name__.startswith("numpy_"):
            if is_variable or not self._traces_numpy:
                leave_to_python(
                    "NumPy", "NumPy computes this itself, since its rules differ from torch's. Use torch's ops."
                )
            self.trace.uses_numpy = True
        if target is Tensor.set_ or target == "set_":
            leave_to_python("Assignment to .data", "It gives the tensor other memory. Use copy_() instead.")
        if "c10d" in str(getattr(target, "__module__", "")):
            leave_to_python(
                "Collective", "A collective must run exactly once on every rank. Call it outside the compiled code."
            )

    def check_writing_op(self, target: Any, args: Any = (), kwargs: Any = None) -> None:
        if reason := objection(target, args, dict(kwargs or {}), self._trains):
            leave_to_python(str(target), f"This custom op writes to its arguments, and {reason}.")

    def finish(self, original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        changes = Changes(output)
        self.trace.changed, self._conversions = changes.objects, changes.conversions
        self.trace.only_fills = changes.only_fills
        self._assume_definitions(output.side_effects.keepalive)
        if self._any_grad_mode and not self.trace.reads_grad_mode:
            # A call's key has the rest of torch's global state.
            guards = output.guards.inner
            guards -= type(guards)(each for each in guards if each.create_fn is GuardBuilder.GLOBAL_STATE)
        result = original(output, *args, **kwargs)
        if self._has_skipped_leaf and self.trace.graph and leaves.would_show(self.trace.graph.graph):
            self.trace.breaks.append(GraphBreak.own("requires_grad_", _LEAF, []))
        return result

    def _skips_leaf(self, tx: Any, tensor: Any, flags: list[Any]) -> bool:
        if not (self.skips_leaves and self._trains and tx.output.current_tracer.parent is None):
            return False
        is_on = all(each.is_python_constant() and each.as_python_constant() is True for each in flags)
        self._has_skipped_leaf |= (skips := is_on and leaves.mark_leaf(tensor.as_proxy().node))
        return skips

    def _enter_function(self, tx: Any) -> None:
        if is_triton_launch(tx.f_code):
            leave_to_python(
                "Triton kernel",
                "A Triton kernel of the model's own is launched by Python. Make it a torch.library.custom_op.",
            )
        if isinstance(function := getattr(getattr(tx, "funcvar", None), "fn", None), FunctionType):
            self._functions[function] = None
        if tx.f_code is type(os.environ).__getitem__.__code__ and tx.symbolic_locals["key"].is_python_constant():
            self._assume_variable(tx.symbolic_locals["key"].as_python_constant())

    def _assume_variable(self, name: str) -> None:
        value = os.environ.get(name)
        self.trace.assumptions.add_test(
            lambda: os.environ.get(name) == value, f"The environment variable {name} changed."
        )

    def _assume_definitions(self, objects: list[Any]) -> None:
        """Patching a class, or reloading its file, changes a function that was traced or which function it has."""
        assumptions = self.trace.assumptions
        for function in self._functions:
            if is_users(function.__code__.co_filename):
                assumptions.add_attribute(function, "__code__")
                for name in ("__defaults__", "__kwdefaults__"):
                    if getattr(function, name):
                        assumptions.add_attribute(function, name)
        for kind in dict.fromkeys(map(type, objects)):
            members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
            for name, member in members.items():
                if isinstance(member, FunctionType) and member in self._functions and not _is_plumbing(member.__code__):
                    assumptions.add_attribute(kind, name)


class FragmentRules(Rules):
    """With `resumes_loops`, a graph break within a loop over layers ends the graph, and not the tracing."""

    defers_warnings = defers_logs = skips_leaves = False
    # Torch 2.11 would not check a parameter again. A whole call's graph does that itself, which is quicker.
    settings = {"skip_tensor_guards_with_matching_dict_tags": False}  # noqa: RUF012

    def __init__(self, resumes_loops: bool, trains: bool) -> None:
        super().__init__()
        self._resumes_loops, self._loops = resumes_loops, loops_private.Loops()
        self._trains &= trains

    def step(self, original: Callable[..., Any], tx: Any) -> Any:
        is_fixed = self._resumes_loops and tx.parent is None and self._loops.starts_fixed_loop(tx)
        goes_on = super().step(original, tx)
        if is_fixed and goes_on:
            tx.stack[-1] = loops_private.as_tuple_iterator(tx, tx.stack[-1])
        return goes_on

    def call(self, original: Callable[..., Any], tx: Any, fn: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        super().call(original, tx, fn, args, kwargs)
        if tx.parent is None:
            self._loops.after_call(tx, callee(fn), args)

    def is_held_by_loop(self, original: Callable[..., Any], tx: Any) -> bool:
        if not original(tx):
            return False
        self.trace.resumes_loop = self._resumes_loops and tx.parent is None and loops_private.can_resume(tx)
        return not self.trace.resumes_loop

    def finish(self, original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().finish(original, output, *args, **kwargs)
        self.trace.changed = [each for each in self.trace.changed if type(each) is not loops_private.TUPLE_ITERATOR]
        return result


def _is_reentrant_checkpoint(fn: Any, kwargs: dict[str, Any]) -> bool:
    if not type(fn.realize()).__name__.startswith("Checkpoint"):
        return False
    return "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant() is not False


def _refuse_python_random(*args: Any, **kwargs: Any) -> NoReturn:
    leave_to_python("Python's random numbers", "Python draws its random numbers anew in each call. Use torch.rand.")


def _is_plumbing(code: Any) -> bool:
    """Torch's machinery for calling modules and for `no_grad`, which has no say in a result."""
    module = torch.nn.modules.module.__file__
    return code.co_filename in (module, torch.autograd.grad_mode.__file__, torch.autograd.function.__file__)
