"""Rules for a trace that is never run: it only learns what a call would do, going past the harmless graph breaks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable, VariableTracker
from torch._guards import TracingContext

from compiler.capture.fx_graphs import example_value
from compiler.capture.places import users_line
from compiler.frontend.dynamo.changes_private import Changes
from compiler.frontend.dynamo.hooks_private import callee, hooked, leave_to_python, method_name
from compiler.frontend.dynamo.rules_private import Rules
from compiler.support.autocast import autocasting, current_autocast
from compiler.support.draws import Drawing, private_draws
from compiler.support.quiet import without_warnings
from compiler.support.tensors import copy_of, is_plain_tensor, storage_address
from compiler.support.writes import EffectError, WriteGuard

_MOST_EVALUATIONS = 64  # Each runs the graph from its start.
_CLOCKS = (time.time, time.perf_counter, time.monotonic)
_WITHOUT_EFFECT = (time.sleep, torch._dynamo.graph_break)


class EffectRules(Rules):
    """Where Python asks for a tensor's values, it gets them from the graph so far, run on copies."""

    settings = {  # noqa: RUF012
        "allow_rnn": True,
        "capture_scalar_outputs": True,
        "capture_dynamic_output_shape_ops": True,
        "rewrite_assert_with_torch_assert": False,
    }

    defers_logs = False  # A handler may do anything.

    def __init__(self) -> None:
        super().__init__(traces_numpy=True)
        self.written: list[Tensor] = []
        self.draws = self.prints = self.raises = self._has_failed = False
        self._autocast, self._evaluations = current_autocast(), 0
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self.change_line = ""
        """Where the call changes a Python object."""
        self._touched: dict[int, str] = {}
        self._begin(None)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        def note(original: Callable[..., Any], books: Any, variable: Any) -> Any:
            if id(variable) not in self._touched:
                self._touched[id(variable)] = users_line(TracingContext.extract_stack())
            return original(books, variable)

        with super().applied(), hooked([(SideEffects, "check_allowed_side_effect", note)]):
            yield

    def _begin(self, tracer: Any) -> None:
        """Dynamo erases a node that fails, so each is copied as it comes."""
        self._tracer, self._graph, self._copies = tracer, fx.Graph(), dict[fx.Node, fx.Node]()

    def step(self, original: Callable[..., Any], tx: Any) -> Any:
        name = "" if tx.instruction_pointer is None else tx.instructions[tx.instruction_pointer].opname
        is_test = name in ("UNARY_NOT", "TO_BOOL") or ("JUMP" in name and ("IF_TRUE" in name or "IF_FALSE" in name))
        if is_test and _is_computed(tx.stack[-1]):
            tx.stack[-1] = ConstantVariable.create(self._value(tx.stack[-1], bool))
        try:
            return super().step(original, tx)
        except Exception as error:
            if not self._has_failed and (tx.parent is None or isinstance(error, TorchRuntimeError)):
                self._on_failure(tx.output, error)
            raise

    def call(self, original: Callable[..., Any], tx: Any, fn: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        if (method := method_name(fn)) in ("item", "tolist"):
            return tx.push(VariableTracker.build(tx, self._value(fn.obj, getattr(Tensor, str(method)))))
        if getattr(callee(fn), "_torchdynamo_disable", False) and fn.source:  # It asks only not to be compiled.
            name = "_torchdynamo_orig_callable"
            if inner := getattr(getattr(fn, "value", None), name, None):
                fn = VariableTracker.build(tx, inner, AttrSource(fn.source, name))
        return super().call(original, tx, fn, args, kwargs)

    def answer(self, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if function is print and "file" not in kwargs:
            self.prints = True
            return None
        if any(function is each for each in (bool, int, float)) and len(args) == 1 and _is_computed(args[0]):
            return self._value(args[0], function)
        if any(function is each for each in _CLOCKS):
            return function()
        if any(function is each for each in _WITHOUT_EFFECT):
            return None
        return super().answer(tx, function, args, kwargs)

    def check_op(self, target: Any, is_variable: bool) -> None:
        if "triton" in str(getattr(target, "__name__", "")):
            leave_to_python("Triton kernel", "What a Triton kernel writes to is not known.")
        super().check_op(target, is_variable=False)

    def check_writing_op(self, target: Any, args: Any = (), kwargs: Any = None) -> None:
        """Its schema says what it writes to."""

    def add_node(self, original: Callable[..., Any], tracer: Any, *args: Any, **kwargs: Any) -> Any:
        node = super().add_node(original, tracer, *args, **kwargs)
        if tracer.parent is None:
            if tracer is not self._tracer:
                self._begin(tracer)
            with contextlib.suppress(KeyError):  # The output, once Dynamo has rearranged its graph.
                self._copies[node] = self._graph.node_copy(node, self._copies.__getitem__)
        return node

    def finish(self, original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        if output.root_tracer is self._tracer:
            self._evaluate(None)
        variables = (output.side_effects.id_to_variable.get(id(each)) for each in Changes(output).objects)
        self.change_line = next(filter(None, (self._touched.get(id(each)) for each in variables)), "")
        return super().finish(original, output, *args, **kwargs)

    def _on_failure(self, output: Any, error: Exception) -> None:
        """Learn whether eager fails there too, and before it has changed anything."""
        self._has_failed = True
        if Changes(output).objects:
            return
        try:
            if output.root_tracer is self._tracer:
                self._evaluate(None)
        except Exception as real:
            self.raises = not isinstance(real, EffectError) and not self.trace.catches
        else:
            self.raises = str(error).lstrip().startswith("Observed exception")

    def _value(self, variable: Any, convert: Callable[[Any], Any]) -> Any:
        self._evaluations += 1
        if self._evaluations > _MOST_EVALUATIONS:
            raise EffectError("it looks at tensors' values too often")
        value = convert(self._evaluate(variable.as_proxy().node))
        if self.draws:
            raise EffectError("which branch runs may depend on random numbers")
        return value

    def _evaluate(self, wanted: fx.Node | None) -> Any:
        with ThreadPoolExecutor(1) as pool:  # Another thread has none of the tracer's modes, and keeps the graph's.
            return pool.submit(self._run, wanted).result()

    def _run(self, wanted: fx.Node | None) -> Any:
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        graph.graph_copy(self._graph, copies)
        graph.output(wanted and copies[self._copies[wanted]])
        values: dict[fx.Node, Any] = {}
        originals: dict[int, tuple[Tensor, Tensor]] = {}
        for node, copy in self._copies.items():
            if node.op == "get_attr":
                values[copies[copy]] = self._tracer.output_graph.get_submodule(node.target)
            elif node.op == "placeholder":
                real: Any = node.meta["grapharg"].example if "grapharg" in node.meta else None
                values[copies[copy]] = real
                if _may_be_written(real, example_value(node)):
                    own = values[copies[copy]] = copy_of(real)
                    originals[storage_address(own)] = own, real
        guard, drawing = WriteGuard(own for own, _ in originals.values()), Drawing()
        stream, autocast = torch.cuda.stream(self._stream), autocasting(self._autocast)
        with stream, autocast, torch.no_grad(), private_draws(), without_warnings(), guard, drawing:
            result = fx.Interpreter(nn.Module(), graph=graph).run(initial_env=values)
        self.written, self.draws = [originals[address][1] for address in guard.written], drawing.count > 0
        return result


def _is_computed(variable: Any) -> bool:
    return isinstance(variable, TensorVariable | SymNodeVariable)


def _may_be_written(real: Any, fake: Any) -> bool:
    """A norm updates its statistics without a trace in their version."""
    if type(real) not in (Tensor, nn.Parameter) or not is_plain_tensor(real):
        return False
    is_statistic = real.dim() == 1 and not isinstance(real, nn.Parameter)
    return is_statistic or (not fake.is_inference() and fake._version > 0)
