"""One `compile` or `autotune` call, from the moment that its example inputs are known."""

from __future__ import annotations

import gc
import linecache
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from autotune.config import StoredChooser
from autotune.interrupts import interruptible
from autotune.job_session import JobSession
from autotune.measure.speedup import BRIEF_SECONDS, QUICK_GRACE, Comparison
from autotune.report import reporting
from autotune.report.job_report import JobReport
from autotune.report.live import LiveReport
from autotune.report.progress import Publisher, listening, publishing
from autotune.report.report import Report
from autotune.search.stored import graph_in_use
from autotune.search.tuning import Subject, Tuning, tune
from compiler.build.pool import builds_so_far
from compiler.engine.settings import Settings
from compiler.ir.labels import inputs_label
from compiler.support.draws import private_draws
from compiler.support.errors import UsageError
from compiler.support.phase_clock import PhaseClock

if TYPE_CHECKING:
    from compiler.frontend import Controller
    from compiler.frontend.jobs.job import Job

Example = tuple[tuple[Any, ...], dict[str, Any]]
_NEVER = 1 << 30


class Session:
    _controller: Controller
    report: Report

    def __init__(self, chooser: StoredChooser, tuning: Tuning | None) -> None:
        self._chooser = chooser
        self._tuning = tuning
        self._progress: Publisher | None = None
        self.clock = PhaseClock()
        self._inputs = ""
        self._is_waiting = self._is_measuring = False
        self._is_search_due = self._has_searched_step = False
        self._earlier_builds = builds_so_far()
        self._is_searched_later = False
        self._comparison: Comparison | None = None

    def run(self, model: Any, settings: Settings, example: Example | None, largest: Example | None = None) -> Any:
        """The compiled model. With no example, all the work waits for its first call."""
        with self._running() if example is not None else nullcontext() as progress:
            if progress:
                if self._tuning:
                    self._tuning.start(settings, progress)
                self.clock.begin("capture")
            from compiler.frontend import compile_model, controller_of, is_job  # Dynamo takes a second to import.

            if is_job(model):
                return self._run_job(model, settings, example, largest)
            fast = compile_model(model, replace(settings, chooser=self._chooser, on_phase=self._on_phase))
            controller = controller_of(fast)
            self._attach(controller)
            controller.compilation.largest = largest
            if example is not None:
                self._inputs = inputs_label(*example)
                controller.compilation.prepare(*example)
        self._is_waiting = self.report.mode == "pending"
        return fast

    def join(self, job: Job, name: str) -> JobSession:
        """Gives the job one report, and this session's search."""
        chooser = self._chooser

        def attach(controller: Controller, is_searched_later: bool) -> Session:
            session = Session(chooser, None)
            session._is_searched_later = is_searched_later
            session._adopt(controller)
            return session

        return JobSession(job, JobReport(name, job.settings.freeze), chooser, self._tuning, attach)

    def compare(self, seconds: float, grace: float) -> Comparison | None:
        """Time this module against eager, as part of a job's search."""
        (subject := self._subject(Publisher())).compare(seconds, grace)
        self._comparison = subject.comparison or self._comparison
        return self._comparison

    def conclude(self, default_us: Mapping[str, float], is_searched: bool) -> None:
        """Bring this module's report up to date after a job's search, and go back to eager if that is faster."""
        if self.report.mode != "pending":
            reporting.add_plan(self.report, self._controller, self._chooser, default_us)
            self._judge(is_searched)

    def _run_job(self, original: Any, settings: Settings, example: Example | None, largest: Example | None) -> Any:
        from compiler.frontend import compile_job
        from compiler.frontend.jobs.examples import run_if_harmless

        if largest is not None:
            raise UsageError("up_to gives one model's largest inputs, and a job has several. Leave it out.")
        fast, job = compile_job(original, settings)
        report = self.join(job, type(original).__name__).report
        with listening(self._progress.listener) if self._progress and self._progress.listener else nullcontext():
            if example is not None and (note := run_if_harmless(fast, *example)):
                report.notes.append(note)
        return fast

    def _adopt(self, controller: Controller) -> None:
        """Take over a controller that a job has just made, giving it this session's chooser."""
        settings = replace(controller.settings, chooser=self._chooser, on_phase=self._on_phase)
        controller.settings = controller.compilation.settings = settings
        self._attach(controller, is_waiting=True)

    def _attach(self, controller: Controller, is_waiting: bool = False) -> None:
        self._is_waiting = is_waiting
        self._controller = weakref.proxy(controller)  # A cycle would keep GPU memory until the next collection.
        self.report = controller.report = LiveReport(controller, self._chooser)
        from compiler.saved.saving import save

        controller.save = save
        controller.compilation.on_prepared = self._on_prepared
        controller.compilation.on_generating = self._on_generating
        controller.compilation.around_compiling = self._running
        controller.on_copied = self._on_copied
        if controller.job:
            self.join(controller.job, self.report.model).include_root(self)

    def _on_copied(self, controller: Controller) -> Any:
        from compiler.frontend import compiled

        fast = compiled(controller)
        Session(self._chooser, None)._attach(controller, is_waiting=True)
        return fast

    @contextmanager
    def _running(self) -> Iterator[Publisher]:
        if self._progress:
            yield self._progress
            return
        with ExitStack() as stack:
            stack.enter_context(interruptible())
            stack.enter_context(nullcontext() if self._tuning else _postponing_full_collections())
            stack.callback(self._stop)
            linecache.checkcache()  # The report quotes lines, of files that may have been reloaded.
            self._progress = stack.enter_context(publishing())
            if self._is_waiting:  # What happened while waiting for this call is not its cost.
                self.clock, self._earlier_builds = PhaseClock(), builds_so_far()
            yield self._progress

    def _stop(self) -> None:
        self._progress, self._is_measuring = None, False
        if self._tuning and not self._is_search_due:
            self._tuning.close()

    def _on_phase(self, phase: str) -> None:
        if self.report.mode == "pending":
            self.clock.begin(phase)
        if self._progress and not self._is_measuring:
            self._progress.update(phase=phase)

    def _on_prepared(self) -> None:
        report, controller, tuning = self.report, self._controller, self._tuning
        settings = controller.settings
        self.clock.begin("measure")
        self._is_waiting, self._is_measuring = False, True  # The search tells its own progress.
        report.compile_seconds, report.phase_seconds = self.clock.total, self.clock.seconds
        report.mode = reporting.mode_of(controller)
        report.config_match = self._chooser.match_of(program.key for program in controller.programs)
        if tuning or report.config_match != "none":
            report.config = str(self._chooser.store.path)
        if not (tuning or self._is_searched_later):
            reporting.add_mismatch(report, controller, self._chooser)
        stored = [graph_in_use(program, self._chooser) for program in controller.programs]
        with self._running() as progress, torch.no_grad(), private_draws():
            subject = self._subject(progress)
            if tuning and controller.programs and controller.compilation.is_generating:
                tuning.start(settings, progress)  # One search will serve the prompt and the decoding step.
                tuning, self._is_search_due = None, True
            if tuning and controller.programs:
                tune(tuning, subject)
            elif report.mode in ("gpu", "cpu"):
                subject.compare(BRIEF_SECONDS, QUICK_GRACE)
            reporting.add_plan(report, controller, self._chooser, subject.default_us)
        report.builds = builds_so_far() - self._earlier_builds
        self._comparison = subject.comparison
        if not self._is_searched_later:
            self._judge(bool(tuning) or all(entry and entry.eager_faster for entry in stored))

    def _judge(self, is_searched: bool) -> None:
        report, controller = self.report, self._controller
        report.mode = reporting.mode_of(controller)  # A check that raises gives up the compiled model.
        if (comparison := self._comparison) and controller.programs:
            reporting.add_times(report, comparison)
            # With a target, a CPU stands in for that GPU, to show what narrow numbers do to the answer.
            is_preview = controller.settings.precision and controller.settings.target and report.mode == "cpu"
            is_loss = not (controller.settings.strict or is_preview) and comparison.is_loss(controller.torch_device)
            if (comparison.favours_eager and is_searched) or is_loss:
                reporting.prefer_eager(report, controller, comparison)

    def _on_generating(self) -> None:
        report, controller, has_step = self.report, self._controller, bool(self._controller.step_programs)
        is_due = self._is_search_due or (has_step and not self._has_searched_step)
        if not (self._tuning and is_due and controller.programs):
            return
        self._is_search_due, self._has_searched_step, builds = False, has_step, builds_so_far()
        with self._running() as progress, torch.no_grad(), private_draws():
            self._is_measuring = True
            tune(self._tuning, subject := self._subject(progress))
            reporting.add_plan(report, controller, self._chooser, subject.default_us)
        report.builds += builds_so_far() - builds
        if subject.comparison and controller.programs:
            reporting.add_times(report, subject.comparison)

    def _subject(self, progress: Publisher) -> Subject:
        label = f"{self.report.model} {self._inputs}".strip()
        return Subject(self._controller, self._chooser, self.report, progress, self.clock, label)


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
