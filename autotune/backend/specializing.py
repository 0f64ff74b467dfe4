"""Compiles, and if asked tunes, one graph for one set of weights: for one shape, or in buckets."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from autotune import api
from autotune.backend.dynamo_graph import DynamoGraph
from autotune.backend.options import Options
from autotune.backend.telling import GraphReport, tell
from autotune.config import ConfigStore, StoredChooser
from autotune.report import reporting
from compiler.capture.fx_graphs import without_grad_switches
from compiler.engine.graph_runner import Declined, GraphRunner
from compiler.engine.padded_runner import SizedGraph
from compiler.engine.settings import Fallback, RaceAllowance
from compiler.frontend.dynamo.trace import Trace
from compiler.frontend.dynamo.varying import NotGeneral
from compiler.frontend.graph_call import GraphCall, Record
from compiler.frontend.graph_compiler import refuse_own_gradients
from compiler.frontend.ledger import Ledger
from compiler.frontend.sized_call import SizedCall
from compiler.frontend.specialization import Specialization
from compiler.ir.device import main_device
from compiler.support.errors import UnsupportedGraphError, summarize
from compiler.support.lock import compile_lock

_TRAINING = "It is compiled for training: the kernel counts are those of a forward and a backward pass."


def specialize(
    traced: DynamoGraph,
    values: Sequence[Any],
    tensors: Sequence[Tensor],
    options: Options,
    ledger: Ledger,
    note: str | None,
) -> Specialization:
    """`values` are those of the graph's scalars, and `tensors` its other inputs. May raise `BadInputs`.

    The result is called with `tensors` as the arguments.
    """
    began, chooser, graph = time.perf_counter(), StoredChooser(options.store), traced.specialized(values)
    record = _record(traced, options, chooser, ledger)
    try:
        _refuse_unsupported(graph, tensors)
        with compile_lock:
            runner = GraphRunner(graph, tensors, traced.held, record.settings, traced.trains)
        record.first_call = record.compiled = [runner]
        record.add_note(runner.caveat)
        record.add_note(note)
    except Declined as declined:
        record.add_fallback(Fallback(declined.kind, "graph", traced.where, str(declined)))
    call = GraphCall(Trace(graph), next(iter(record.compiled), None), record)
    found = _specialization(call, record, [*_arguments(traced.held, tensors).values()], tensors)
    _report(traced, found, chooser, began)
    return found


def trace_with_symbols(traced: DynamoGraph, inputs: Sequence[Any]) -> SizedGraph:
    """Capture one graph for all sizes and all sets of weights. May raise `NotGeneral`, with the reason."""
    try:
        _refuse_unsupported(traced.graph, inputs)
        with compile_lock:
            return SizedGraph(traced.graph, inputs, traced.weights, traced.trains)
    except (Declined, UnsupportedGraphError) as error:
        raise NotGeneral(summarize(error)) from None


def specialize_in_buckets(
    traced: DynamoGraph, sized: SizedGraph, inputs: Sequence[Any], options: Options, ledger: Ledger
) -> Specialization:
    """Compile this call's bucket. The result takes all the graph's inputs. May raise `BadInputs` or `NotGeneral`."""
    began, chooser = time.perf_counter(), StoredChooser(options.store)
    record, sized = _record(traced, options, chooser, ledger), copy.copy(sized)  # It keeps the folded weights.
    values = sized.symbols.read(tensors := sized.boxed(inputs))
    varying = range(len(values)) if traced.symbols_vary else ()
    call = SizedCall(sized, GraphCall(Trace(sized.graph), None, record), record, record.settings, values, varying)
    with compile_lock:
        if not (call.build_for(values, tensors) and call.runner):
            raise NotGeneral("no plan could be made")
    record.first_call = [call.runner]
    found = _specialization(call, record, [inputs[place] for place in traced.arguments], tensors)
    found.sized = call
    _report(traced, found, chooser, began)
    return found


def tune(traced: DynamoGraph, values: Sequence[Any], tensors: Sequence[Tensor], options: Options) -> Options:
    """Search for what the config lacks. The result has the winners, and asks for no further search."""
    assert options.search is not None
    graph = without_grad_switches(traced.specialized(values))
    with torch.no_grad():
        api.autotune(_of_arguments(graph, traced.held, tensors), (_arguments(traced.held, tensors),), **options.search)
    return replace(options, store=ConfigStore.open(options.search.get("config")), search=None)


def _record(traced: DynamoGraph, options: Options, chooser: StoredChooser, ledger: Ledger) -> Record:
    freeze = options.settings.freeze and not traced.trains
    settings = replace(options.settings, chooser=chooser, freeze=freeze, allowance=RaceAllowance())
    return Record(settings, ledger=ledger, fallbacks=list(traced.fallbacks))


def _refuse_unsupported(graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
    if any(node.op == "call_module" for node in graph.graph.nodes):  # Its weights would pass for constants.
        raise Declined("unsupported", "It calls a module that Dynamo did not look into.")
    refuse_own_gradients(graph, inputs)


def _specialization(
    call: GraphCall | SizedCall, record: Record, arguments: Sequence[Tensor], tensors: Sequence[Tensor]
) -> Specialization:
    def run(forward: Any, inputs: Sequence[Tensor], kwargs: Any, given: Sequence[Tensor], key: Any) -> Any:
        return record.ledger.run_graphs(given, record.why_not_compiled, call, inputs)

    return Specialization(record, run, (*arguments,), {}, main_device(t for t in tensors if isinstance(t, Tensor)))


def _report(traced: DynamoGraph, found: Specialization, chooser: StoredChooser, began: float) -> None:
    record = found.record
    record.add_note(_TRAINING if any(runner.trains for runner in found.runners) else None)
    report = GraphReport(found, traced.name)
    reporting.add_plan(report, found, chooser, {})
    record.fallbacks = report.fallbacks  # So that later calls reach the report.
    report.mode = reporting.mode_of(found)
    report.config_match = chooser.match_of(program.key for program in found.programs)
    report.config = None if report.config_match == "none" else str(chooser.store.path)
    reporting.add_mismatch(report, found, chooser)
    report.compile_seconds = time.perf_counter() - began
    tell(report)


def _arguments(held: list[int], tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    return {place: tensor for place, tensor in enumerate(tensors) if place not in held}


def _of_arguments(function: Callable[..., Any], held: list[int], tensors: Sequence[Tensor]) -> Callable[..., Any]:
    """`function` of its arguments alone. The weights are in its closure, where they count as a model's own."""
    weights, count = {place: tensors[place] for place in held}, len(tensors)

    def graph(arguments: dict[int, Tensor]) -> Any:
        values = []
        for place in range(count):
            values.append(weights[place] if place in weights else arguments[place])
            # Dynamo orders inputs as it first looks at them, and a config's key for the graph depends on that order.
            getattr(values[-1], "dtype", None)
        return function(*values)

    return graph
