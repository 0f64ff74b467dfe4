"""Compiles what Dynamo traces of one kind of call, and lists what it could not trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch import Tensor, fx, nn

from compiler.capture.fx_graphs import output_values, structure_of
from compiler.capture.places import definition_of, first_line
from compiler.capture.symbolic import is_symbolic
from compiler.engine.graph_runner import Declined, GraphRunner
from compiler.engine.padded_runner import SizedGraph
from compiler.engine.settings import Fallback, Settings
from compiler.engine.step_calls import StepCalls
from compiler.frontend.dynamo.trace import GraphBreak, Trace
from compiler.frontend.dynamo.varying import NotGeneral
from compiler.frontend.graph_breaks import as_fallback
from compiler.frontend.graph_call import GraphCall, Record
from compiler.frontend.layers import Layers
from compiler.frontend.ledger import recompiling
from compiler.frontend.libraries import offloading_of
from compiler.frontend.ranges import prepare_range
from compiler.frontend.reachable import Reachable
from compiler.frontend.sized_call import SizedCall
from compiler.ir.graph import InputOrder, TensorType
from compiler.ir.layout import densified
from compiler.ir.sizes import symbols_in
from compiler.support.autocast import current_autocast
from compiler.support.errors import BadInputs, summarize
from compiler.support.lock import compile_lock
from compiler.support.structure import flatten
from compiler.support.tensors import is_plain_tensor
from compiler.support.torch_private import sets_grad_mode

_NAMED_TENSORS = (nn.Module.named_parameters, nn.Module.named_buffers)
NOT_FROZEN = "Though frozen, the model reads its weights anew in every call, because {}."
OVERGROWN = (
    "The model pads or rounds a size that varies at so many stages that one trace for all its values would take "
    "minutes. Each value is compiled when it recurs. Resize the inputs to a few sizes."
)
_STATIC = "A graph is traced again for each size or value, since with these left open {}."
_CHANGES_ITSELF = "it changes its own attributes"


class ReadsGradMode(Exception):
    """A trace with gradients enabled cannot serve calls without."""


class GraphCompiler:
    def __init__(self, forward: Callable[..., Any], record: Record, trains: bool, is_steady: bool = False) -> None:
        self._where, self._record, self._trains = definition_of(forward), record, trains
        self._is_steady = is_steady
        self._held = {id(each) for each in Reachable(forward).tensors}
        self._shared: dict[Hashable, GraphRunner] = {}
        self._set_up: GraphRunner | None = None
        self.needs_any_grad_mode = False
        """Set while tracing with gradients enabled for the sake of calls without."""

    def compile_whole(self, trace: Trace, forward: Callable[..., Any], arguments: Any) -> GraphCall | SizedCall:
        if self.needs_any_grad_mode and trace.reads_grad_mode:
            raise ReadsGradMode
        tensors, reachable = trace.converted(trace.inputs), Reachable(forward)
        weights = [
            place
            for place, each in enumerate(tensors)
            if place not in trace.arguments or isinstance(each, nn.Parameter)
        ]
        settings = _for_step(self._record.settings, trace)
        changes_itself = settings.freeze and not trace.conversions and any(each in reachable for each in trace.changed)
        is_set_up = changes_itself and trace.only_fills and not self._record.compiled
        if changes_itself:
            settings = replace(settings, freeze=False) if is_set_up else self._unfrozen(_CHANGES_ITSELF)
        elif settings.freeze and any(isinstance(tensors[i], Tensor) and tensors[i].is_inference() for i in weights):
            settings = self._unfrozen("they were made under inference_mode, where torch sees no change to them")
        if trace.catches:  # After an error the Python makes the call again, so nothing may have been written.
            settings = replace(settings, disable=settings.disable | {"state_in_place"})
        assert trace.graph is not None
        if is_symbolic(trace.graph):
            return self._sized_call(trace, self._sized_graph(trace, tensors, weights), tensors, settings, forward)
        is_plain = not trace.changed or trace.conversions
        order = input_order(trace, reachable, flatten(arguments)[1]) if settings.freeze and is_plain else None
        call = GraphCall(trace, self._runner(trace, tensors, weights, settings, order), self._record, forward)
        if is_set_up:
            call.note_if_repeated, self._set_up = NOT_FROZEN.format(_CHANGES_ITSELF), call.runner
        elif call.runner and not changes_itself and self._record.first_call == [self._set_up]:
            self._record.first_call = [call.runner]  # From now on, this is what the example runs.
        return call

    def compile_fragment(self, trace: Trace) -> Callable[[Sequence[Tensor]], Sequence[Any]] | None:
        """After a graph break, like layers share a graph. A program is tied to its weights, so each gets its own."""
        assert trace.graph is not None
        if trace.catches:
            reason = "An except clause may catch an error of its ops, so this function runs as Python."
            self._record.add_fallback(Fallback("unsupported", "graph", first_line(trace.graph), reason))
            return None
        settings = self._record.settings
        if not any(node.op.startswith("call") for node in trace.graph.graph.nodes):
            return _without_ops(
                trace.graph, StepCalls(trace.deferred, settings, self._record.add_note) if trace.deferred else None
            )
        settings = self._unfrozen("some of it runs as Python") if settings.freeze else _for_step(settings, trace)
        parameters = [place for place, each in enumerate(trace.inputs) if isinstance(each, nn.Parameter)]
        weights = [place for place, each in enumerate(trace.inputs) if place in parameters or id(each) in self._held]
        trace.conversions, layers = {}, Layers[GraphCall | SizedCall]()
        sized = self._sized_graph(trace, trace.inputs, weights) if is_symbolic(trace.graph) else None

        def compile_layer(tensors: Sequence[Tensor]) -> GraphCall | SizedCall:
            if sized:
                return self._sized_call(trace, sized, sized.boxed(tensors), settings, None)
            return GraphCall(trace, self._runner(trace, tensors, weights, settings), self._record)

        def add_layer(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], Sequence[Any]]:
            with compile_lock:
                if (call := layers.take_spare()) is None:
                    try:
                        with recompiling("A graph was called with another layer's weights, or with new ones."):
                            call = compile_layer(tensors)
                    except (BadInputs, NotGeneral):
                        if sized and tensors is trace.inputs:
                            raise NotGeneral from None
                        eager = GraphCall(trace, None, self._record)
                        return (lambda inputs: eager(sized.boxed(inputs))) if sized else eager
                    settings.on_phase("capture")
                layers.add([tensors[place] for place in parameters], call)
            return call

        def run(tensors: Sequence[Tensor]) -> Sequence[Any]:
            return (layers.find([tensors[place] for place in parameters]) or add_layer(tensors))(tensors)

        return run if getattr(add_layer(trace.inputs), "runner", None) else None

    def objection(self, forward: Callable[..., Any]) -> str | None:
        modules = Reachable(forward, enter_modules=False).modules
        self._record.add_note(reason := next(filter(None, map(offloading_of, modules)), None))
        return reason

    def on_break(self, found: GraphBreak) -> None:
        fallback = as_fallback(found, self._where)
        # Each caller of the function that broke reports it again.
        if not any(known.kind == "graph_break" and known.where == fallback.where for known in self._record.fallbacks):
            self._record.add_fallback(fallback)

    def on_overgrown_size(self) -> None:
        self._record.add_note(OVERGROWN)

    def on_too_many_versions(self, code: CodeType | None) -> None:
        where = f"{code.co_filename}:{code.co_firstlineno}" if code else self._where
        self._record.add_note(
            f"The code at {where} reads a Python value that keeps changing. It runs eagerly for new values."
        )

    def _unfrozen(self, reason: str) -> Settings:
        self._record.add_note(NOT_FROZEN.format(reason))
        return replace(self._record.settings, freeze=False)

    def _sized_graph(self, trace: Trace, tensors: Sequence[Tensor], weights: list[int]) -> SizedGraph:
        """From here on, the trace's graph takes its numbers in boxes."""
        assert trace.graph is not None
        try:
            refuse_own_gradients(trace.graph, tensors)
            sized = SizedGraph(trace.graph, tensors, weights, self._trains and torch.is_grad_enabled())
        except Exception as error:  # Torch's symbolic tracing fails in many ways that its static tracing does not.
            self._record.add_note(_STATIC.format(summarize(error)))
            raise NotGeneral from None
        trace.graph = sized.graph
        return sized

    def _sized_call(
        self,
        trace: Trace,
        sized: SizedGraph,
        tensors: Sequence[Tensor],
        settings: Settings,
        forward: Callable[..., Any] | None,
    ) -> SizedCall:
        """With a plan for this call."""
        symbols, values = sized.symbols, sized.symbols.read(tensors)
        seen = [
            symbols.types[place].shape[dim]
            for place, each in enumerate(tensors)
            for dim in trace.varying.get(id(each), ())
        ]
        others = set(range(len(values))) - sized.ladder.sizes
        template = GraphCall(trace, None, self._record, forward)
        call = SizedCall(sized, template, self._record, settings, values, symbols_in(seen).union(others))
        call.is_partly_rigid = any(type(size) is int for size in seen)
        if self._record.promises:
            prepare_range(call, tensors)
        if not (call.runner or call.build_for(values, tensors, self._is_steady)):
            raise NotGeneral
        return call

    def _runner(
        self,
        trace: Trace,
        tensors: Sequence[Tensor],
        weights: list[int],
        settings: Settings,
        order: InputOrder | None = None,
    ) -> GraphRunner | None:
        """Traces that differ only in their guards, as under `inference_mode`, share one."""
        assert trace.graph is not None
        trains = self._trains and torch.is_grad_enabled()
        make = functools.partial(GraphRunner, trace.graph, tensors, weights, settings, trains, order)
        try:
            refuse_own_gradients(trace.graph, tensors)
            if trains or not all(type(each) in (Tensor, nn.Parameter) and is_plain_tensor(each) for each in tensors):
                self._record.compiled.append(runner := make())
            else:
                parameters = tuple(id(each) for each in tensors if isinstance(each, nn.Parameter))
                types = tuple((TensorType.of(each), each.device) for each in tensors)
                key = structure_of(trace.graph), types, tuple(weights), parameters, settings.freeze, current_autocast()
                if key not in self._shared:
                    self._shared[key] = make()
                    self._record.compiled.append(self._shared[key])
                runner = self._shared[key]
        except Declined as declined:
            self._record.add_declined(trace.graph, declined)
            return None
        self._record.add_note(runner.caveat)
        return runner


def _without_ops(graph: fx.GraphModule, step: StepCalls | None) -> Callable[[Sequence[Tensor]], Sequence[Any]]:
    """For a graph that at most hands inputs on."""

    def run(tensors: Sequence[Tensor]) -> Sequence[Any]:
        return graph(*tensors)

    return (lambda tensors: step.start(run, tensors)()) if step else run


def _for_step(settings: Settings, trace: Trace) -> Settings:
    return replace(settings, is_step=True) if trace.deferred and trace.deferred.has_backward else settings


def refuse_own_gradients(graph: fx.GraphModule, tensors: Sequence[Tensor]) -> None:
    if torch.is_grad_enabled():
        needed = any(getattr(each, "requires_grad", False) for each in output_values(graph))
        is_own = needed and not any(getattr(each, "requires_grad", False) for each in tensors)
    else:
        is_own = any(sets_grad_mode(node) and node.args[0] for node in graph.graph.nodes)
    if is_own:
        raise Declined("unsupported", "it turns gradients on")


def input_order(trace: Trace, reachable: Reachable, arguments: Sequence[Tensor]) -> InputOrder | None:
    """Parameters, buffers, other weights and then every argument. A tied weight stands where it is last named."""
    places = {id(each): place for place, each in enumerate(trace.inputs)}
    if not trace.arguments <= {places.get(id(each)) for each in arguments} or not all(map(is_plain_tensor, arguments)):
        return None
    roots = reachable.roots
    stores = [list(named(root, remove_duplicate=False)) for named in _NAMED_TENSORS for root in roots]
    held = reversed({id(each): each for store in reversed(stores) for _, each in reversed(store)}.values())
    weights = [places[id(each)] for each in (*held, *trace.inputs) if id(each) in places]
    given = [places[id(each)] if places.get(id(each)) in trace.arguments else _dense_type(each) for each in arguments]
    return [*(place for place in dict.fromkeys(weights) if place not in trace.arguments), *given]


def _dense_type(tensor: Tensor) -> TensorType:
    return replace(TensorType.of(tensor), strides=densified(tensor.shape, tensor.stride()))
