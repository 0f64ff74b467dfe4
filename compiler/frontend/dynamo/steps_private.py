"""Traces past `backward()`, clipping and the optimiser, by deferring them until the graph has run.

What the rest of the frame does must not depend on their effects. Where it might, the graph ends.
"""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.amp import GradScaler
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from compiler.capture.ancestry import memory_of, writes
from compiler.capture.deferred import Deferred, Kind, marker, outlives, take_deferred
from compiler.capture.fx_graphs import example_value, output_values
from compiler.frontend.dynamo.changes_private import Changes
from compiler.frontend.dynamo.hooks_private import (
    Hook,
    callee,
    hooked,
    is_within_except,
    leave_to_python,
    method_name,
    start_over,
)
from compiler.frontend.dynamo.trace import GraphBreak, Trace
from compiler.support.optimizers_private import has_gradient_hooks, has_step_hooks, is_torchs_own, scaler_tensors
from compiler.support.tensors import is_plain_tensor, storage_address

_METHODS: dict[type, dict[str, Kind]] = {
    Optimizer: {"step": "step", "zero_grad": "zero_grad"},
    LRScheduler: {"step": "schedule"},
    GradScaler: {"unscale_": "unscale_", "step": "scaled_step", "update": "update"},
    nn.Module: {"zero_grad": "zero_grad"},
}
_DISABLED: dict[str, Callable[..., Any]] = {
    "scale": lambda scaler, outputs: outputs,
    "unscale_": lambda scaler, optimizer: None,
    "step": lambda scaler, optimizer, *args: optimizer.step(*args),
    "update": lambda scaler, *args: None,
}
_NAMES = {*_DISABLED, "zero_grad"}
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_GRADIENT_NAMES = ("grad", "_grad")
_WHAT = "Training step"
_IN_PYTHON = "This backward() runs as Python, because {}."
_REST = "It {}, so from here on it runs as Python. Do that after the step."
_HOOKED = "A hook was put on a parameter or on the optimiser, or one of its methods was replaced."
_OUTLIVES = (
    "A tensor keeps its gradient past backward(), as a GAN's fakes do, so each model's call is a graph of its own."
)


class StepRules:
    """For one trace. A method is known by the instruction that loads it, since Dynamo wraps each in another way."""

    def __init__(self, trace: Trace, defers: bool) -> None:
        self._trace, self._defers, self._has_gradients = trace, defers, torch.is_grad_enabled()
        self._known: list[Deferred] = []
        self._begin()

    def _begin(self) -> None:
        self._kinds: list[Kind] = []
        self._methods: list[tuple[Any, Any, str]] = []
        """Each that was loaded: its variable, that of its object, and its name."""
        self._owners: list[Any] = []
        self._written: set[int] = set()
        """The storages that the deferred calls write to."""
        self._saved: set[Any] = set()
        """The memory that the backward pass may read."""
        self._reads_gradients = False
        self._loss: Any = None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        hooks: list[Hook] = [
            (InstructionTranslatorBase, "step", self._step),
            (InstructionTranslatorBase, "call_function", self._call),
            (SubgraphTracer, "create_node", self._add_node),
        ]
        with hooked(hooks):
            yield
        trace, loss = self._trace, self._loss
        self._begin()
        if trace.graph is None:
            return
        if loss is not None and outlives(loss, output_values(trace.graph)):
            trace.breaks.insert(0, GraphBreak.own(_WHAT, _OUTLIVES, self._where))
            trace.is_refused = True
        elif deferred := take_deferred(trace.graph, self._known):
            trace.deferred, trace.changed, trace.only_fills = deferred, [*trace.changed, deferred], False

    def _step(self, original: Callable[..., Any], tx: Any) -> Any:
        if tx.instruction_pointer is None:
            return original(tx)
        if tx.instruction_pointer == 0 and tx.parent is None:  # Dynamo may start over.
            self._begin()
        instruction = tx.instructions[tx.instruction_pointer]
        name = instruction.argval if type(instruction.argval) is str else None
        is_load = instruction.opname in _LOADS
        self._reads_gradients |= (is_gradient := name in _GRADIENT_NAMES and "FAST" not in instruction.opname)
        if self._kinds and (reason := self._hazard(tx, name if is_load else None, is_gradient)):
            # From within the instruction, where Dynamo answers with a graph break.
            refusing = defaultdict[int, Any](lambda: lambda *_: leave_to_python(_WHAT, reason))
            with mock.patch.object(tx, "dispatch_table", refusing):
                return original(tx)
        if is_load and name == "backward":  # Not at the call, which Dynamo leaves out once it has broken there.
            self._note_loss(tx, tx.stack[-1].realize())
        if not (is_load and name in _NAMES):
            return original(tx)
        owner, depth = tx.stack[-1], len(tx.stack) - 1
        goes_on = original(tx)
        self._methods += [(each, owner, str(name)) for each in tx.stack[depth:]]
        return goes_on

    def _note_loss(self, tx: Any, loss: Any) -> None:
        is_outermost = tx.output.current_tracer.parent is None and isinstance(loss, variables.TensorVariable)
        if is_outermost and (value := example_value(loss.as_proxy().node)).grad_fn:
            self._loss, self._where = value, [frame.frame_summary() for frame in reversed(list(_frames(tx)))]

    def _hazard(self, tx: Any, attribute: str | None, is_gradient: bool) -> str | None:
        if is_gradient:
            return _REST.format("reads or sets a .grad")
        value = _real(tx.stack[-1]) if tx.stack else None
        if attribute and any(value is each for each in self._owners) and not _kind_of(value, attribute):
            return _REST.format(f"reads .{attribute} of the {type(value).__name__}")
        # A counter would have the whole step compiled again for each of its values.
        if (type(value) is int and "backward" in self._kinds) or (type(value) is float and "schedule" in self._kinds):
            return _REST.format("reads a Python number that may change with each step")
        return None

    def _add_node(
        self, original: Callable[..., Any], tracer: Any, op: str, target: Any, *rest: Any, **more: Any
    ) -> Any:
        if (self._written or self._saved) and op.startswith("call") and target is not marker:
            operands: list[fx.Node] = []
            fx.node.map_arg(rest[:2], operands.append)
            changed = {memory_of(node) for node, real in _inputs(tracer) if storage_address(real) in self._written}
            if any(node.target is marker or memory_of(node) in changed for node in operands):
                leave_to_python(_WHAT, _REST.format("uses a parameter or a norm that the step changes"))
            if operands and writes(op, target) and memory_of(operands[0]) in self._saved:
                leave_to_python(_WHAT, _REST.format("writes to a tensor of the forward pass after backward()"))
        return original(tracer, op, target, *rest, **more)

    def _call(self, original: Callable[..., Any], tx: Any, fn: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        result, function = None, callee(fn)
        if method_name(fn) == "backward":
            result = self._backward(tx, fn.obj, bool(args or kwargs))
        elif function is clip_grad_norm_ or function is clip_grad_value_:
            result = self._clip(tx, function, args, kwargs)
        elif method := next(((owner, name) for each, owner, name in self._methods if each is fn), None):
            if not kwargs and (stand_in := self._stand_in(tx, *method, args)):
                return original(tx, UserFunctionVariable(stand_in), [method[0], *args], kwargs)
            result = self._call_method(tx, *method, args, kwargs)
        return original(tx, fn, args, kwargs) if result is None else tx.push(result)

    def _stand_in(self, tx: Any, receiver: Any, name: str, args: list[Any]) -> Any:
        """For a `GradScaler`'s method that is to be traced, since Dynamo enters none."""
        if not (issubclass(type(scaler := _real(receiver)), GradScaler) and is_torchs_own(scaler, name)):
            return None
        is_enabled, reference = scaler.is_enabled(), weakref.ref(scaler)
        install_guard(receiver.source.make_guard(GuardBuilder.ID_MATCH))
        self._trace.assumptions.add_test(lambda: _get(reference).is_enabled() == is_enabled, "A GradScaler changed.")
        if not is_enabled:
            return _DISABLED.get(name)
        if name != "scale" or len(args) != 1 or not isinstance(loss := args[0].realize(), variables.TensorVariable):
            return None
        if not scaler_tensors(scaler):  # Made for real, as a cache is filled.
            scaler._lazy_init_scale_growth_tracker(example_value(loss.as_proxy().node).device)
            start_over(tx)
        return _scaled

    def _backward(self, tx: Any, loss: Any, has_arguments: bool) -> Any:
        if (value := example_value(loss.as_proxy().node)) is not self._loss:
            return None
        trained = [real for _, real in _inputs(tx.output.root_tracer) if real.requires_grad]
        if has_arguments or value.numel() != 1 or not value.is_floating_point() or not self._has_gradients:
            return None
        if set(self._kinds) - {"zero_grad"} or not all(each.is_leaf for each in trained):
            return None
        if any(frame.maybe_has_backedge() for frame in _frames(tx)):
            leave_to_python(_WHAT, _IN_PYTHON.format("it is within a loop. Compile the loop's body instead"))
        if has_gradient_hooks(trained):
            leave_to_python(_WHAT, _IN_PYTHON.format("a parameter has a hook. Remove that when it is not needed"))
        if not self._may_defer(tx):
            return None
        references = list(map(weakref.ref, trained))
        self._trace.assumptions.add_test(
            lambda: not has_gradient_hooks(filter(_is_tensor, map(_get, references))), _HOOKED
        )
        used = (node for node in tx.output.graph.nodes if node.users or node.op != "placeholder")
        self._saved = set(map(memory_of, used))
        return self._defer(tx, Deferred("backward"), trained, [loss])

    def _clip(self, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        given = _bound(function, args, kwargs)
        if not (given and self._may_defer(tx) and "clip_norm" not in self._kinds):
            return None
        parameters, *options = given
        if not all(type(_constant(each)) in (int, float, bool, type(None)) for each in options):
            return None
        is_norm = function is clip_grad_norm_
        if is_norm and _constant(options[2]):  # `error_if_nonfinite`.
            return None
        is_one = isinstance(parameters.realize(), variables.TensorVariable)
        tensors = [each.realize() for each in ([parameters] if is_one else _unpacked(tx, parameters))]
        are_inputs = all(isinstance(each, variables.TensorVariable) and each.source for each in tensors)
        if not (tensors and are_inputs and all(each.as_proxy().node.op == "placeholder" for each in tensors)):
            leave_to_python(_WHAT, "It clips no tensor, or one that the step itself has made.")
        reals = [tensor.as_proxy().node.meta["grapharg"].example for tensor in tensors]
        if not all(type(each) in (Tensor, nn.Parameter) and is_plain_tensor(each) for each in reals):
            leave_to_python(_WHAT, "It clips a parameter that is sharded, sparse or quantized.")
        call = Deferred("clip_norm" if is_norm else "clip_value", options=tuple(map(_constant, options)))
        return self._defer(tx, call, reals, tensors)

    def _call_method(self, tx: Any, receiver: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        owner = _real(receiver)
        if not ((kind := _kind_of(owner, name)) and is_torchs_own(owner, name) and self._may_defer(tx)):
            return None
        objects, options, given = [receiver], (), [*args, *kwargs.values()]
        if kind == "zero_grad" and all(type(_constant(each)) is bool for each in given) and len(given) < 2:
            options = tuple(map(_constant, given))  # type: ignore[assignment]
        elif kind in ("unscale_", "scaled_step") and len(given) == 1 and isinstance(_real(given[0]), Optimizer):
            objects += given
        elif given:
            return None
        owners = list(map(_real, objects))
        optimizers = [each for each in owners if isinstance(each, Optimizer) and kind != "zero_grad"]
        references = list(map(weakref.ref, optimizers))
        reference = weakref.ref(owner)

        def is_plain() -> bool:
            are_plain = all(is_torchs_own(each(), "step") and not has_step_hooks(each()) for each in references)
            return are_plain and is_torchs_own(reference(), name)

        read = {id(each) for one in optimizers for each in (one, one.param_groups, *one.param_groups)} | {id(owner)}
        if not is_plain() or any(kind == "schedule" or id(each) in read for each in Changes(tx.output).objects):
            return None
        for each in objects:
            install_guard(each.source.make_guard(GuardBuilder.ID_MATCH))
        self._trace.assumptions.add_test(is_plain, _HOOKED)
        written: list[Tensor] = []
        if kind != "zero_grad":
            self._owners += [owner, owner.optimizer] if kind == "schedule" else owners
            written = [tensor for each in self._owners for tensor in _tensors_of(each)]
        return self._defer(tx, Deferred(kind, tuple(map(weakref.ref, owners)), options), written, [])

    def _may_defer(self, tx: Any) -> bool:
        is_outermost = tx.output.current_tracer.parent is None
        return self._defers and is_outermost and not (self._reads_gradients or is_within_except(tx))

    def _defer(self, tx: Any, call: Deferred, written: Sequence[Tensor], operands: Sequence[Any]) -> Any:
        self._known.append(call)
        self._kinds.append(call.kind)
        gradients = (each.grad for each in written if each.is_leaf and each.grad is not None)
        self._written |= {storage_address(each) for each in (*written, *gradients) if is_plain_tensor(each)}
        arguments = len(self._known) - 1, *(each.as_proxy() for each in operands)
        proxy = tx.output.create_proxy("call_function", marker, arguments, {})
        if call.kind == "clip_norm":
            return wrap_fx_proxy(tx, proxy)
        proxy.node.meta["example_value"] = None
        return ConstantVariable.create(None)


def _kind_of(owner: Any, name: str) -> Kind | None:
    return next((names.get(name) for kind, names in _METHODS.items() if issubclass(type(owner), kind)), None)


def _tensors_of(owner: Any) -> list[Tensor]:
    if isinstance(owner, GradScaler):
        return scaler_tensors(owner)
    if not isinstance(owner, Optimizer):
        return []
    values = [each for store in (*owner.param_groups, *owner.state.values()) for each in store.values()]
    return [*filter(_is_tensor, values), *(each for group in owner.param_groups for each in group["params"])]


def _scaled(scaler: Any, loss: Tensor) -> Any:
    return loss * scaler._scale.to(loss.device)


def _real(variable: Any) -> Any:
    """The value of a variable that existed before the frame. Reading it adds no guard."""
    if not issubclass(type(variable), variables.LazyVariableTracker):
        return vars(variable).get("value") if getattr(variable, "source", None) else None
    return _real(variable.realize()) if variable.is_realized() else variable.peek_value() if variable.source else None


def _constant(variable: Any) -> Any:
    if not isinstance(variable, variables.VariableTracker):
        return variable
    return variable.as_python_constant() if variable.is_python_constant() else variable


def _bound(function: Any, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    """With the defaults. Nothing if the call would raise."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return []
    bound.apply_defaults()
    return list(bound.arguments.values())


def _unpacked(tx: Any, iterable: Any) -> list[Any]:
    return list(variables.VariableTracker.build(tx, list).call_function(tx, [iterable], {}).items)


def _inputs(tracer: Any) -> list[tuple[fx.Node, Tensor]]:
    nodes = tracer.output_graph.root_tracer.graph.find_nodes(op="placeholder")
    pairs = ((node, node.meta["grapharg"].example) for node in nodes if "grapharg" in node.meta)
    return [(node, real) for node, real in pairs if _is_tensor(real) and is_plain_tensor(real)]


def _frames(tx: Any) -> Iterator[Any]:
    while tx is not None:
        yield tx
        tx = tx.parent


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _get(reference: weakref.ref[Any]) -> Any:
    return reference()
