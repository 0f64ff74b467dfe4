"""One graph, compiled and checked for one shape and one set of weights."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, fx

from autotune import api, reporting
from autotune.backend.dynamo_graph import DynamoGraph
from autotune.backend.options import Options
from autotune.backend.telling import tell
from autotune.config import ConfigStore, StoredChooser
from autotune.report import Report
from compiler.accuracy import Verdict
from compiler.capture.lock import compile_lock
from compiler.capture.runner import SHORT_OF_MEMORY, GraphRunner, Record
from compiler.device import main_device
from compiler.errors import KernelError, NbtuneError, summarize
from compiler.module.example import Example
from compiler.module.gradients import WithGradients
from compiler.module.training import baseline_of
from compiler.serialization import inputs_label
from compiler.settings import Fallback

_TRAINING = "It is compiled for training: the kernel counts are those of a forward and a backward pass."


class RehearsalError(Exception):
    """Eager did not take the call, so there is nothing to check against. Another call may fare better."""


class Specialization:
    """`values` are those of the graph's scalars, and `tensors` its other inputs. A `reporting.Compilation`."""

    def __init__(self, traced: DynamoGraph, values: Sequence[Any], tensors: Sequence[Tensor], options: Options) -> None:
        held = traced.held
        began, chooser = time.perf_counter(), StoredChooser(options.store)
        settings = replace(options.settings, chooser=chooser, freeze=options.settings.freeze and not traced.trains)
        arguments = tuple(_arguments(held, tensors).values())
        report = Report(f"{traced.name} ({inputs_label(arguments, {})})", frozen=settings.freeze)
        report.fallbacks += traced.fallbacks
        self.settings, self.fallbacks = settings, report.fallbacks
        self.torch_device = main_device(each for each in tensors if isinstance(each, Tensor))
        self._traced, self._eager = traced, traced.specialized(values, with_grad_switches=True).forward
        graph = traced.specialized(values, with_grad_switches=not traced.forgot_no_grad)
        self._record = Record(settings, report.fallbacks, report.notes)  # What later calls meet reaches the report.
        runner = GraphRunner(graph, held, self._record)
        with compile_lock:
            self.verdict = self._check(graph, runner, tensors)
        self.programs = programs = [runner.program] if self.verdict and runner.program else []
        self._runner = runner if programs else None
        self._recomputing = None
        if programs and traced.forgot_no_grad:
            self._recomputing = WithGradients(self._eager, lambda args, *_: runner(args), self._record)
        if programs and traced.trains:
            report.notes.append(_TRAINING)
        reporting.add_plan(report, self, chooser, {})
        report.mode = reporting.mode_of(self)
        report.config_match = chooser.match_of(program.key for program in programs)
        report.config = None if report.config_match == "none" else str(options.store.path)
        report.compile_seconds = time.perf_counter() - began
        tell(report)

    def run(self, tensors: Sequence[Tensor]) -> Any:
        if self._recomputing:
            return self._recomputing(tuple(tensors), {}, tensors)
        return self._runner(tensors) if self._runner else self._eager(*tensors)

    def refresh(self) -> None:
        if self._runner:
            self._runner.refresh()

    def _check(self, graph: fx.GraphModule, runner: GraphRunner, tensors: Sequence[Tensor]) -> Verdict | None:
        """Compiles, leaving the tensors and the random state as they were. None if eager has to serve."""
        if any(node.op == "call_module" for node in graph.graph.nodes):  # Its weights would pass for constants.
            return self._give_up("unsupported", "It calls a module that Dynamo did not look into.")
        held = self._traced.held
        example = Example((_arguments(held, tensors),), {}, self._traced.trains)
        try:
            baseline = baseline_of(_of_arguments(graph.forward, held, tensors), example)
        except Exception as error:
            raise RehearsalError(f"A trial run of it raised {summarize(error)}") from error
        if baseline.obstacle:
            return self._give_up("unsupported", baseline.obstacle)
        baseline.compute_reference()
        compiled = _of_arguments(lambda *tensors: runner(tensors), held, tensors)
        try:
            verdict = baseline.judge(baseline.run(lambda args, kwargs: compiled(*args)))
        except torch.OutOfMemoryError:
            return self._give_up("unsupported", SHORT_OF_MEMORY)
        except Exception as error:
            if isinstance(error, NbtuneError) and self.settings.strict:
                raise
            return self._give_up("failed", f"The compiled graph raised {summarize(error)}")
        if not verdict.right:
            return self._give_up("failed", f"The compiled graph differs from eager: {verdict.problem}")
        if baseline.caveat:
            self._record.add_note(baseline.caveat)
        return verdict

    def _give_up(self, kind: Literal["failed", "unsupported"], reason: str) -> Verdict | None:
        if kind == "failed" and self.settings.strict:
            raise KernelError(f"{reason.rstrip('.')}. Leave out the option strict to run it eagerly.")
        self._record.add_fallback(Fallback(kind, "graph", self._traced.where, reason))
        return None


def tune(traced: DynamoGraph, values: Sequence[Any], tensors: Sequence[Tensor], options: Options) -> Options:
    """Search for what the config lacks. The result has the winners, and asks for no further search."""
    assert options.search is not None
    graph = traced.specialized(values, with_grad_switches=not traced.forgot_no_grad)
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
