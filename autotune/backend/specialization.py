"""One graph, compiled and checked for one shape and one set of weights."""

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
from compiler.engine.settings import Fallback
from compiler.frontend.dynamo.trace import Trace
from compiler.frontend.example import FirstVariedCall
from compiler.frontend.graph_call import GraphCall, Record
from compiler.frontend.graph_compiler import refuse_own_gradients
from compiler.ir.device import main_device
from compiler.ir.serialization import inputs_label
from compiler.support.lock import compile_lock

_TRAINING = "It is compiled for training: the kernel counts are those of a forward and a backward pass."


class Specialization:
    """`values` are those of the graph's scalars, and `tensors` its other inputs. A `reporting.Compilation`.

    Making one may raise `BadInputs`.
    """

    def __init__(self, traced: DynamoGraph, values: Sequence[Any], tensors: Sequence[Tensor], options: Options) -> None:
        began, chooser = time.perf_counter(), StoredChooser(options.store)
        settings = replace(options.settings, chooser=chooser, freeze=options.settings.freeze and not traced.trains)
        arguments = tuple(_arguments(traced.held, tensors).values())
        report = Report(f"{traced.name} ({inputs_label(arguments, {})})", frozen=settings.freeze)
        report.fallbacks += traced.fallbacks
        self.settings, self.fallbacks = settings, report.fallbacks
        self.torch_device = main_device(each for each in tensors if isinstance(each, Tensor))
        record = Record(settings, fallbacks=report.fallbacks, notes=report.notes)  # So that later calls reach it.
        graph, runner = traced.specialized(values), None
        try:
            if any(node.op == "call_module" for node in graph.graph.nodes):  # Its weights would pass for constants.
                raise Declined("unsupported", "It calls a module that Dynamo did not look into.")
            refuse_own_gradients(graph, tensors)
            with compile_lock:
                runner = GraphRunner(graph, tensors, traced.held, settings, traced.trains)
            record.add_note(runner.caveat)
            record.add_note(_TRAINING if runner.trains else None)
        except Declined as declined:
            record.add_fallback(Fallback(declined.kind, "graph", traced.where, str(declined)))
        self._call, self._held = GraphCall(Trace(graph), runner, record), traced.held
        self._first_varied = FirstVariedCall.after(arguments) if runner else None
        self.programs = [runner.program] if runner else []
        self.verdict = runner.verdict if runner else None
        reporting.add_plan(report, self, chooser, {})
        report.mode = reporting.mode_of(self)
        report.config_match = chooser.match_of(program.key for program in self.programs)
        report.config = None if report.config_match == "none" else str(options.store.path)
        report.compile_seconds = time.perf_counter() - began
        tell(report)

    def run(self, tensors: Sequence[Tensor]) -> Any:
        runner = self._call.runner
        if runner and self._first_varied and self._first_varied.is_this([*_arguments(self._held, tensors).values()]):
            runner.is_due, self._first_varied = True, None
        return self._call(tensors)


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
