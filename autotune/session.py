"""One `compile` or `autotune` call, from the moment that its example inputs are known."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from autotune import reporting
from autotune.budget import Budget, Limits
from autotune.comparison import FULL_SECONDS, QUICK_SECONDS, Comparison, compare_with_eager
from autotune.config import ConfigSaveError, ConfigStore, ConfigWarning, GraphEntry, StoredChooser
from autotune.progress import Publisher, publishing
from autotune.report import Report
from autotune.stored import graph_in_use, settles
from autotune.workers import Worker
from compiler.errors import summarize
from compiler.module import compile_model, controller_of
from compiler.settings import Settings

if TYPE_CHECKING:
    from autotune.workers.local import LocalWorker
    from compiler.program import Program


class Session:
    """With no limits it never searches."""

    def __init__(self, model: Any, settings: Settings, store: ConfigStore, limits: Limits | None) -> None:
        self._chooser = StoredChooser(store)
        self._limits = limits
        self._progress: Publisher | None = None
        self._worker: LocalWorker | None = None
        self._phases: list[tuple[str, float]] = []
        self._default_us: dict[str, float] = {}
        self.fast = compile_model(model, replace(settings, chooser=self._chooser, on_phase=self._on_phase))
        self._controller = controller = controller_of(self.fast)
        name = type(model).__name__ if isinstance(model, torch.nn.Module) else getattr(model, "__name__", "function")
        # One list of notes, so that the report also tells what later calls meet.
        self._report = controller.report = Report(name, frozen=settings.freeze, notes=controller.notes)
        controller.on_prepared = self._on_prepared

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with self._running():
            if self._limits and torch.cuda.is_initialized() and self._controller.settings.executor == "auto":
                self._start_worker()  # It imports torch while the model is captured.
            self._controller.prepare(args, kwargs)

    @contextmanager
    def _running(self) -> Iterator[Publisher]:
        if self._progress:
            yield self._progress
            return
        with ExitStack() as stack:
            stack.callback(self._stop)
            self._progress = stack.enter_context(publishing())
            yield self._progress

    def _stop(self) -> None:
        worker, self._worker, self._progress = self._worker, None, None
        if worker:
            worker.close()

    def _start_worker(self) -> LocalWorker:
        from autotune.workers.local import LocalWorker

        self._worker = self._worker or LocalWorker()
        return self._worker

    def _open_worker(self) -> Worker:
        worker = self._start_worker()
        worker.device = str(self._controller.torch_device)
        return worker

    def _on_phase(self, phase: str) -> None:
        if self._report.mode == "pending":
            self._phases.append((phase, time.monotonic()))
            if self._progress:
                self._progress.update(phase=phase)

    def _on_prepared(self) -> None:
        report, controller = self._report, self._controller
        report.mode = reporting.mode_of(controller)
        report.config_match = self._chooser.match_of(program.key for program in controller.programs)
        if self._limits or report.config_match != "none":
            report.config = str(self._chooser.store.path)
        self._phases.append(("measure", time.monotonic()))
        report.compile_seconds = self._phases[-1][1] - self._phases[0][1]
        with self._running() as progress, torch.no_grad():
            comparison = self._compare(progress, QUICK_SECONDS) if report.mode in ("gpu", "cpu") else None
            stored = [graph_in_use(program, self._chooser) for program in controller.programs]
            if comparison and self._limits:
                comparison = self._tune(self._limits, comparison, stored, progress)
            elif self._limits and report.mode == "interpreter":
                report.notes.append("Nothing was searched: the interpreter's time says nothing of a GPU's.")
            reporting.add_plan(report, controller, self._chooser, self._default_us)
            if comparison:
                reporting.add_times(report, comparison)
                if comparison.favours_eager and (self._limits or all(item and item.eager_faster for item in stored)):
                    self._prefer_eager(comparison)

    def _compare(self, progress: Publisher, seconds: float) -> Comparison | None:
        progress.update(phase="measure")
        try:
            return compare_with_eager(self._controller, seconds)
        except Exception as error:
            if self._controller.settings.strict:
                raise
            self._report.notes.append(
                f"The model was not timed, as calling it again and again failed: {summarize(error)}"
            )
            return None

    def _tune(
        self, limits: Limits, before: Comparison, stored: list[GraphEntry | None], progress: Publisher
    ) -> Comparison:
        report, budget = self._report, Budget(limits)
        pairs = zip(self._controller.programs, stored, strict=True)
        programs = [program for program, entry in pairs if not settles(entry, limits)]
        if not programs:
            effort = min(entry.budget_s for entry in stored if entry)
            report.notes.append(
                f"The config holds a finished search. A budget over {2 * effort:g} s would go on with it."
            )
            return before
        if report.mode == "cpu":
            report.notes.append("Without a GPU, only the graph's options were searched, by real CPU time.")
        report.untuned_ms, after = before.compiled.ms, before
        seconds = max(min(FULL_SECONDS, limits.seconds / 10), 6e-3 * (before.eager.ms + before.compiled.ms))
        entries: list[GraphEntry] = []
        try:
            entries = self._search(programs, budget, before, seconds, progress)
            if report.tuning_gain or (before.speedup is None and budget.seconds_left > seconds):
                after = self._compare(progress, seconds) or before
        except KeyboardInterrupt:
            report.interrupted = True
        finally:
            for entry in entries:
                self._chooser.store.record(programs[0].device, replace(entry, eager_faster=after.favours_eager))
            self._save()
        report.search_seconds = budget.elapsed
        if report.interrupted:
            report.notes.append("The search was interrupted. This is the best so far, and another run goes on from it.")
        elif not report.trials and budget.limits.trials and budget.seconds_left < seconds + self._seconds_in()["check"]:
            report.notes.append("The budget is too small for one trial of this model.")
        return after

    def _search(
        self, programs: list[Program], budget: Budget, before: Comparison, reserve: float, progress: Publisher
    ) -> list[GraphEntry]:
        from autotune.search.tuner import Costs, Tuner

        seconds = self._seconds_in()
        last_check = self._phases[-1][1] - self._phases[-2][1] if len(self._phases) > 1 else 0.0
        costs = Costs(before.compiled.ms / 1e3, seconds["plan"] + seconds["check"] - last_check, last_check)
        tuner = Tuner(self._controller, self._chooser, self._report, progress, budget, costs)
        self._default_us = tuner.default_us
        return tuner.run(programs, self._open_worker, reserve)

    def _seconds_in(self) -> dict[str, float]:
        seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        for (phase, began), (_, ended) in zip(self._phases, self._phases[1:], strict=False):
            seconds[phase] += ended - began
        return seconds

    def _save(self) -> None:
        try:
            self._chooser.store.save()
        except ConfigSaveError as error:
            self._report.save_error = str(error)
            self._report.notes.append(str(error))
            warnings.warn(str(error), ConfigWarning, stacklevel=2)

    def _prefer_eager(self, comparison: Comparison) -> None:
        times = f"{comparison.compiled.ms:.3g} ms against {comparison.eager.ms:.3g} ms"
        self._controller.prefer_eager(f"no plan was measurably faster than eager ({times})")
        report = self._report
        report.mode, report.triton_kernels, report.library_calls = "eager", 0, 0
        report.compiled_ms = report.tuning_gain = None
