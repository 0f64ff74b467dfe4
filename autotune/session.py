"""One `compile` or `autotune` call, from the moment that its example inputs are known."""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from autotune import reporting
from autotune.budget import Budget, Limits
from autotune.config import ConfigSaveError, ConfigWarning, GraphEntry, StoredChooser
from autotune.costs import costs_of, refined
from autotune.interrupts import interruptible
from autotune.progress import Publisher, publishing
from autotune.report import Report
from autotune.speedup import BRIEF_SECONDS, FULL_SECONDS, QUICK_GRACE, QUICK_SECONDS, Comparison, compare_with_eager
from autotune.stored import finished_note, graph_in_use, settles
from autotune.workers import Worker
from autotune.workers.local import LocalWorker
from compiler.build import has_triton
from compiler.build.pool import builds_so_far
from compiler.errors import summarize
from compiler.phases import PhaseClock
from compiler.runtime.checking import same_draws
from compiler.serialization import inputs_label
from compiler.settings import Settings

if TYPE_CHECKING:
    from autotune.fleet.cluster import Cluster
    from autotune.search.archive import Archive
    from autotune.search.sites import Tunable
    from compiler.module import Controller
    from compiler.program import Program

Example = tuple[tuple[Any, ...], dict[str, Any]]
_NEVER = 1 << 30


class Session:
    """With no limits it never searches. With an address it searches on that cluster, and not here."""

    _controller: Controller
    _report: Report

    def __init__(
        self, chooser: StoredChooser, limits: Limits | None, address: str | None = None, archive: Archive | None = None
    ) -> None:
        self._chooser = chooser
        self._limits = limits
        self._address, self._archive = address, archive
        self._cluster: Cluster | None = None
        self._progress: Publisher | None = None
        self._worker: LocalWorker | None = None
        self._clock = PhaseClock()
        self._inputs = ""
        self._is_deferred, self._is_measuring = True, False
        self._earlier_builds = builds_so_far()
        self._comparison: Comparison | None = None
        self._default_us: dict[str, float] = {}

    def run(self, model: Any, settings: Settings, example: Example | None) -> Any:
        """The compiled model. With no example, all the work waits for its first call."""
        with self._running() if example is not None else nullcontext():
            if example is not None:
                self._is_deferred = False
                self._connect()  # First, so that a wrong address costs no compilation.
                self._clock.begin("capture")
            from compiler.module import compile_model, controller_of  # Dynamo takes a second to import.

            fast = compile_model(model, replace(settings, chooser=self._chooser, on_phase=self._on_phase))
            controller = controller_of(fast)
            self._attach(controller)
            if example is not None:
                self._inputs = inputs_label(*example)
                is_local = self._limits and not self._address and settings.executor == "auto"
                if is_local and torch.cuda.is_initialized() and has_triton():
                    self._worker = LocalWorker()  # It imports torch while the model is captured.
                controller.prepare(*example)
        return fast

    def _attach(self, controller: Controller) -> None:
        self._controller = weakref.proxy(controller)  # A cycle would keep GPU memory until the next collection.
        self._report = controller.report = reporting.LiveReport(controller, self._chooser)
        controller.on_prepared = self._on_prepared
        controller.around_compiling = self._running
        controller.on_copied = lambda copy: Session(self._chooser, None)._attach(copy)

    @contextmanager
    def _running(self) -> Iterator[Publisher]:
        if self._progress:
            yield self._progress
            return
        with ExitStack() as stack:
            stack.enter_context(interruptible())
            stack.enter_context(nullcontext() if self._limits else _postponing_full_collections())
            stack.callback(self._stop)
            self._progress = stack.enter_context(publishing())
            yield self._progress

    def _stop(self) -> None:
        worker, self._worker, self._progress = self._worker, None, None
        self._is_measuring = False
        cluster, self._cluster = self._cluster, None
        if worker:
            worker.close()
        if cluster:
            cluster.close()

    def _connect(self) -> Cluster | None:
        if self._address and self._progress and not self._cluster:
            from autotune.fleet.cluster import Cluster

            self._progress.update(phase="cluster")
            self._cluster = Cluster(self._address)
        return self._cluster

    def _open_worker(self) -> Worker:
        self._worker = self._worker or LocalWorker()
        self._worker.device = str(self._controller.torch_device)
        return self._worker

    def _on_phase(self, phase: str) -> None:
        if self._report.mode == "pending":
            if phase == "eager" and self._is_deferred:  # What happened while waiting for this call is not its cost.
                self._clock, self._earlier_builds = PhaseClock(), builds_so_far()
            self._clock.begin(phase)
        if self._progress and not self._is_measuring:
            self._progress.update(phase=phase)

    def _on_prepared(self) -> None:
        report, controller = self._report, self._controller
        self._clock.begin("measure")
        self._is_measuring = True  # The search assembles many plans, and tells its own progress.
        report.compile_seconds, report.phase_seconds = self._clock.total, self._clock.seconds
        report.mode = reporting.mode_of(controller)
        report.config_match = self._chooser.match_of(program.key for program in controller.programs)
        if self._limits or report.config_match != "none":
            report.config = str(self._chooser.store.path)
        stored = [graph_in_use(program, self._chooser) for program in controller.programs]
        with self._running() as progress, torch.no_grad(), same_draws(controller.torch_device):
            if self._address and self._limits and controller.programs:
                with self._searching():
                    self._tune_on_cluster(self._limits, progress)
            elif report.mode in ("gpu", "cpu"):
                with self._searching():
                    self._measure_and_tune(stored, progress)
            elif self._limits and report.mode == "interpreter":
                report.notes.append("Nothing was searched: the interpreter's time says nothing of a GPU's.")
            reporting.add_plan(report, controller, self._chooser, self._default_us)
        report.builds = builds_so_far() - self._earlier_builds
        report.mode = reporting.mode_of(controller)  # A check that raises gives up the compiled model.
        if (comparison := self._comparison) and controller.programs:
            reporting.add_times(report, comparison)
            if comparison.favours_eager and (self._limits or all(entry and entry.eager_faster for entry in stored)):
                reporting.prefer_eager(report, controller, comparison)

    @contextmanager
    def _searching(self) -> Iterator[None]:
        report, archive = self._report, self._archive
        try:
            with archive.copying() if archive else nullcontext():
                yield
        except KeyboardInterrupt:
            if self._limits is None:
                raise
            report.interrupted = True
        if report.interrupted:
            report.notes.append("The search was interrupted. This is the best so far; another run goes on from it.")
        if archive and archive.problem:
            report.notes.append(archive.problem)

    def _measure_and_tune(self, stored: list[GraphEntry | None], progress: Publisher) -> None:
        limits = self._limits
        self._compare(progress, QUICK_SECONDS if limits else BRIEF_SECONDS, QUICK_GRACE)
        if limits is None or self._comparison is None:
            return
        pairs = zip(self._controller.programs, stored, strict=True)
        if programs := [program for program, entry in pairs if not settles(entry, limits)]:
            self._tune(programs, Budget(limits), self._comparison, progress)
        else:
            self._report.notes.append(finished_note(stored))

    def _tune_on_cluster(self, limits: Limits, progress: Publisher) -> None:
        from autotune.fleet.search import adopt_results, tune_on_cluster

        cluster, controller = self._connect(), self._controller
        assert cluster
        tune_on_cluster(cluster, controller, self._chooser.store, limits, self._label, self._archive, progress)
        if self._report.mode == "gpu":
            adopt_results(controller, self._chooser)
            self._compare(progress, QUICK_SECONDS, QUICK_GRACE)

    @property
    def _label(self) -> str:
        return f"{self._report.model} {self._inputs}".strip()

    def _compare(self, progress: Publisher, seconds: float, grace: float = 0.0) -> None:
        progress.update(phase="measure")
        try:
            self._comparison = compare_with_eager(self._controller, seconds, grace, self._comparison)
        except Exception as error:
            is_short = isinstance(error, torch.OutOfMemoryError)
            if self._controller.settings.strict and not is_short:
                raise
            cause = "memory is short." if is_short else f"repeating its call failed: {summarize(error)}"
            self._report.notes.append(f"The model was not timed, since {cause}")

    def _tune(self, programs: list[Program], budget: Budget, before: Comparison, progress: Publisher) -> None:
        from autotune.search.sites import LocalSite
        from autotune.search.tuner import Tuner  # Optuna takes most of a second to import.

        report = self._report
        if report.mode == "cpu":
            report.notes.append("Without a GPU, only the graph's options were searched, by real CPU time.")
        report.untuned_ms = before.compiled.ms
        enough = 8e-3 * (before.eager.ms + before.compiled.ms)  # For a warm-up and five rounds.
        seconds = max(min(FULL_SECONDS, budget.limits.seconds / 10), QUICK_SECONDS, enough)
        costs = costs_of(self._clock, before.compiled.ms / 1e3, before.eager.ms / 1e3)
        costs = refined(costs, programs, budget, before.eager.ms / 1e3)
        site = LocalSite(self._controller, self._open_worker)
        tuner = Tuner(site, self._chooser, report, progress, budget, costs, self._archive)
        self._default_us = tuner.default_us
        entries: dict[Tunable, GraphEntry] = {}
        try:
            with torch.autocast(self._controller.torch_device.type, enabled=False):  # A first call may come under it.
                entries = tuner.run(programs, reserve=seconds)
            if report.tuning_gain or (before.speedup is None and budget.seconds_left > seconds / 2):
                self._compare(progress, seconds)
        finally:
            eager_faster = (self._comparison or before).favours_eager
            for program, entry in entries.items():
                self._chooser.store.record(program.device, replace(entry, label=self._label, eager_faster=eager_faster))
            self._save()
            report.search_seconds = budget.elapsed

    def _save(self) -> None:
        try:
            self._chooser.store.save()
        except ConfigSaveError as error:
            self._report.save_error = str(error)
            self._report.notes.append(str(error))
            warnings.warn(str(error), ConfigWarning, stacklevel=2)


@contextmanager
def _postponing_full_collections() -> Iterator[None]:
    """Tracing makes so many objects that Python would walk all of torch's several times, for a quarter second each."""
    young, middle, old = gc.get_threshold()
    if old == _NEVER:  # Another compilation is under way, and puts it back.
        yield
        return
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
