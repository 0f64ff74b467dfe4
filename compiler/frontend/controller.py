"""A compiled model as the tuner, reports and saving see it. They are about its example: the call compiled first."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from compiler.engine.graph_runner import Declined, GraphRunner
from compiler.engine.narrowing import Narrowing
from compiler.engine.program import Program
from compiler.engine.settings import Fallback, PlanSummary, Settings
from compiler.engine.timed_calls import TimedCalls, graph_calls
from compiler.frontend.compilation import TRAIN_MODE, Compilation
from compiler.frontend.dispatch import Dispatcher
from compiler.frontend.dynamo.effects import Effects, find_effects
from compiler.frontend.example import Example
from compiler.frontend.kinds import told_apart
from compiler.frontend.ledger import own_calls
from compiler.frontend.specialization import Specialization
from compiler.frontend.traced_call import TracedCall
from compiler.support.draws import private_draws
from compiler.support.errors import BadInputs
from compiler.support.lock import compile_lock
from compiler.support.quiet import silently
from compiler.support.torch_private import has_global_hooks, has_hooks
from compiler.verify.accuracy import Verdict

_TOKENS = 64  # The decoding steps that a search counts for each prompt.


class Controller:
    def __init__(self, model: Any, settings: Settings, whole: Compilation | None = None) -> None:
        self.model, self.settings = model, settings
        self.compilation = Compilation(model, settings, whole)
        self.dispatcher, self.ledger = Dispatcher(self.compilation), self.compilation.ledger
        self.compiled: Callable[..., Any] = model
        """What the user calls. `drop_in` sets it."""
        self.job: Any = None
        """That of its module's other methods."""
        self.report: Any = None
        """Only kept here: `autotune` writes it, and sets the functions below."""
        self.on_copied: Callable[[Controller], Any]
        """Given the controller of each deep copy, which compiles at its own first call. It gives the compiled model."""
        self.save: Callable[[Controller, Any], None]

    @property
    def torch_device(self) -> torch.device:
        return self.compilation.torch_device

    @property
    def programs(self) -> list[Program]:
        """Those that one call on the example runs, in order."""
        return self._first.programs if self._first else []

    @property
    def later_programs(self) -> list[Program]:
        """Those that the example does not run."""
        first = self.programs
        return [each.program for found in self._all for each in found.record.compiled if each.program not in first]

    @property
    def searched_programs(self) -> list[Program]:
        """The example's, and those of its buckets and of `generate()`. Each is listed once for each run."""
        return [*self.programs, *(runner.program for runner in self._others), *self.step_programs * _TOKENS]

    @property
    def step_programs(self) -> list[Program]:
        """That of the decoding step which holds its cache now, if one does."""
        return [runner.program for runner in self._steps]

    @property
    def verdict(self) -> Verdict | None:
        return self._first.verdict if self._first else None

    @property
    def fallbacks(self) -> list[Fallback]:
        later = [fallback for found in self._all for fallback in found.fallbacks]
        return list(dict.fromkeys([*self.compilation.breaks, *later]))

    @property
    def notes(self) -> list[str]:
        later = [note for found in self._all for note in found.record.notes]
        later += [note for found in self._all for runner in found.record.compiled for note in runner.notes]
        later += [note for narrowing, _ in self.narrowings for note in narrowing.notes]
        notes = dict.fromkeys([*self.compilation.notes, *later])
        return [note for note in notes if note != TRAIN_MODE or not self.compilation.has_trained]

    @property
    def narrowings(self) -> list[tuple[Narrowing, str]]:
        """What `precision` chose for each graph, with a label of its inputs."""
        graphs = ((found, runner) for found in self._all if found.run for runner in found.record.compiled)
        labelled = (
            (runner.program.narrowing, found.record.buckets.get(runner, found.inputs)) for found, runner in graphs
        )
        return [(narrowing, label) for narrowing, label in labelled if narrowing]

    @property
    def plans(self) -> list[PlanSummary]:
        every = [(summary, found.facts) for found in self._all for summary in found.summaries]
        labels = told_apart([(summary.inputs, facts) for summary, facts in every])
        return [replace(summary, inputs=label) for (summary, _), label in zip(every, labels, strict=True)]

    def check(self) -> Verdict:
        """Compare the compiled graphs with eager again. A wrong answer is only reported."""
        verdict = self.compilation.of_example()[1].check_again(self.compilation.forward)
        with contextlib.suppress(BadInputs, Declined):
            others = (*self._others, *self._steps)
            return next((found for runner in others if not (found := runner.check()).right), verdict)
        return verdict

    @contextlib.contextmanager
    def trial_calls(self) -> Iterator[TimedCalls]:
        """An eager and a compiled call for timing: the user's own if that has no effect, and else its graphs'."""
        compilation, call = self.compilation, self.dispatcher.call
        example, found = compilation.of_example()
        obstacle = "a backward pass would fire its hooks" if example.trains else self._effects(example, found).obstacle
        with private_draws(), example.modes(), silently(), own_calls():
            if obstacle:
                yield graph_calls(found.runners, obstacle)
                return
            args, kwargs, model = example.args, example.kwargs, self.model
            eager, compiled = model, self.compiled
            if isinstance(model, nn.Module) and (has_hooks(model) or has_global_hooks() or compilation.has_own_call):
                eager, compiled = compilation.forward, lambda *args, **kwargs: call(args, kwargs)
            yield TimedCalls(functools.partial(eager, *args, **kwargs), functools.partial(compiled, *args, **kwargs))

    @contextlib.contextmanager
    def trial_steps(self) -> Iterator[TimedCalls]:
        """The same for the graph of a decoding step."""
        with private_draws(), silently(), own_calls():
            yield graph_calls(self._steps, "it is a decoding step")

    def prefer_eager(self, reason: str) -> None:
        self.compilation.of_example()[1].use_eager(reason)
        self.compilation.notes[reason] = None

    def forget_eager(self, reason: str) -> None:
        """Undoes `prefer_eager`. The next check compiles the example again."""
        del self.compilation.notes[reason], self.compilation.specializations.static[self.compilation.example_key]

    def refresh(self) -> None:
        """Have the next call of a frozen model check everything, and take in the weights' values."""
        self.compilation.uses.count += 1

    @property
    def _first(self) -> Specialization | None:
        return self.compilation.specializations.static.get(self.compilation.example_key)

    @property
    def _all(self) -> list[Specialization]:
        compilation = self.compilation
        found = (each for part in (compilation, *compilation.parts) for each in part.specializations.all)
        return [*found, *list(compilation.steps.values())]

    @property
    def _others(self) -> list[GraphRunner]:
        """Those of the buckets, and of an encoder's example."""
        first = self._first.runners if self._first else []
        parts = filter(None, (part.specializations.static.get(part.example_key) for part in self.compilation.parts))
        buckets = [runner for found in self._all for runner in list(found.record.buckets) if runner not in first]
        return [*buckets, *(runner for found in parts for runner in found.runners)]

    @property
    def _steps(self) -> list[GraphRunner]:
        runners = (runner for found in list(self.compilation.steps.values()) for runner in found.runners)
        return [runner for runner in runners if runner.program.inputs.has_weights]

    def _effects(self, example: Example, found: Specialization) -> Effects:
        """Those of the example's call, as the model is now."""
        call = self.compilation.forward, example.args, example.kwargs
        with compile_lock, example.modes():
            with contextlib.suppress(BadInputs):
                peek = found.run.capture.peek(*call) if isinstance(found.run, TracedCall) else None
                if (
                    peek
                    and (runner := peek.graph.runner)
                    and not (peek.graph.trace.asks_if_compiling or peek.graph.trace.logs)
                ):
                    written = [peek.tensors[place] for place in runner.written]
                    return Effects(None, peek.graph.trace.changed, written, runner.program.draws)
            return find_effects(*call)
