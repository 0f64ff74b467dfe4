"""Compiles, and if asked tunes, one graph for one shape and one set of weights."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autotune import api
from autotune.backend.dynamo_graph import DynamoGraph
from autotune.backend.options import Options
from autotune.backend.telling import tell
from autotune.config import ConfigStore, StoredChooser
from autotune.report import reporting
from autotune.report.report import Report
from compiler.capture.fx_graphs import without_grad_switches
from compiler.engine.graph_runner import Declined, GraphRunner
from compiler.engine.settings import Fallback, RaceAllowance
from compiler.frontend.dynamo.trace import Trace
from compiler.frontend.graph_call import GraphCall, Record
from compiler.frontend.graph_compiler import refuse_own_gradients
from compiler.frontend.specialization import Specialization
from compiler.ir.device import main_device
from compiler.support.lock import compile_lock

_TRAINING = "It is compiled for training: the kernel counts are those of a forward and a backward pass."


def specialize(
    traced: DynamoGraph, values: Sequence[Any], tensors: Sequence[Tensor], options: Options
) -> Specialization:
    """`values` are those of the graph's scalars, and `tensors` its other inputs. May raise `BadInputs`.

    The result is called with `tensors` as the arguments.
    """
    began, chooser = time.perf_counter(), StoredChooser(options.store)
    settings = replace(options.settings, chooser=chooser, freeze=options.settings.freeze and not traced.trains)
    settings = replace(settings, allowance=RaceAllowance())
    record, graph = Record(settings, fallbacks=list(traced.fallbacks)), traced.specialized(values)
    try:
        if any(node.op == "call_module" for node in graph.graph.nodes):  # Its weights would pass for constants.
            raise Declined("unsupported", "It calls a module that Dynamo did not look into.")
        refuse_own_gradients(graph, tensors)
        with compile_lock:
            runner = GraphRunner(graph, tensors, traced.held, settings, traced.trains)
        record.first_call = record.compiled = [runner]
        record.add_note(runner.caveat)
        record.add_note(_TRAINING if runner.trains else None)
    except Declined as declined:
        record.add_fallback(Fallback(declined.kind, "graph", traced.where, str(declined)))
    call = GraphCall(Trace(graph), next(iter(record.compiled), None), record)
    arguments, device = _arguments(traced.held, tensors), main_device(t for t in tensors if isinstance(t, Tensor))
    found = Specialization(record, lambda _, inputs, *unused: call(inputs), (*arguments.values(),), {}, device)
    report = Report(f"{traced.name} ({found.inputs})", frozen=settings.freeze, notes=record.notes)
    reporting.add_plan(report, found, chooser, {})
    record.fallbacks = report.fallbacks  # So that later calls reach the report.
    report.mode = reporting.mode_of(found)
    report.config_match = chooser.match_of(program.key for program in found.programs)
    report.config = None if report.config_match == "none" else str(options.store.path)
    report.compile_seconds = time.perf_counter() - began
    tell(report)
    return found


def tune(traced: DynamoGraph, values: Sequence[Any], tensors: Sequence[Tensor], options: Options) -> Options:
    """Search for what the config lacks. The result has the winners, and asks for no further search."""
    assert options.search is not None
    graph = without_grad_switches(traced.specialized(values))
    with torch.no_grad():
        api.autotune(_of_arguments(graph, traced.held, tensors), (_arguments(traced.held, tensors),), **options.search)
    return replace(options, store=ConfigStore.open(options.search.get("config")), search=None)


def _arguments(held: list[int], tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    return {place: tensor for place, tensor in enumerate(tensors) if place not in held}


def _of_arguments(function: Callable[..., Any], held: list[int], tensors: Sequence[Tensor]) -> Callable[..., Any]:
    """With the weights in its closure, where the rest of nbtune takes them for a model's own."""
    weights, count = {place: tensors[place] for place in held}, len(tensors)

    def graph(arguments: dict[int, Tensor]) -> Any:
        values = []
        for place in range(count):
            values.append(weights[place] if place in weights else arguments[place])
            # Dynamo orders inputs as it first looks at them, and a config's key for the graph depends on that order.
            getattr(values[-1], "dtype", None)
        return function(*values)

    return graph
