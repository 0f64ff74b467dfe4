"""One `compile` or `autotune` call, from the moment that its example inputs are known."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from autotune.config import StoredChooser
from autotune.interrupts import interruptible
from autotune.measure.speedup import BRIEF_SECONDS, QUICK_GRACE
from autotune.report import reporting
from autotune.report.progress import Publisher, publishing
from autotune.report.report import Report
from autotune.search.stored import graph_in_use
from autotune.search.tuning import Subject, Tuning
from compiler.build.pool import builds_so_far
from compiler.engine.settings import Settings
from compiler.ir.serialization import inputs_label
from compiler.support.draws import private_draws
from compiler.support.phase_clock import PhaseClock

if TYPE_CHECKING:
    from compiler.frontend import Controller

Example = tuple[tuple[Any, ...], dict[str, Any]]
_NEVER = 1 << 30


class Session:
    _controller: Controller
    _report: Report

    def __init__(self, chooser: StoredChooser, tuning: Tuning | None) -> None:
        self._chooser = chooser
        self._tuning = tuning
        self._progress: Publisher | None = None
        self._clock = PhaseClock()
        self._inputs = ""
        self._is_waiting = self._is_measuring = False
        self._is_search_due = self._has_searched_step = False
        self._earlier_builds = builds_so_far()

    def run(self, model: Any, settings: Settings, example: Example | None, largest: Example | None = None) -> Any:
        """The compiled model. With no example, all the work waits for its first call."""
        with self._running() if example is not None else nullcontext() as progress:
            if progress:
                if self._tuning:
                    self._tuning.start(settings, progress)
                self._clock.begin("capture")
            from compiler.frontend import compile_model, controller_of  # Dynamo takes a second to import.

            fast = compile_model(model, replace(settings, chooser=self._chooser, on_phase=self._on_phase))
            controller = controller_of(fast)
            self._attach(controller)
            controller.compilation.largest = largest
            if example is not None:
                self._inputs = inputs_label(*example)
                controller.compilation.prepare(*example)
        self._is_waiting = self._report.mode == "pending"
        return fast

    def _attach(self, controller: Controller, is_waiting: bool = False) -> None:
        self._is_waiting = is_waiting
        self._controller = weakref.proxy(controller)  # A cycle would keep GPU memory until the next collection.
        self._report = controller.report = reporting.LiveReport(controller, self._chooser)
        from compiler.saved.saving import save

        controller.save = save
        controller.compilation.on_prepared = self._on_prepared
        controller.compilation.on_generating = self._on_generating
        controller.compilation.around_compiling = self._running
        controller.on_copied = lambda copy: Session(self._chooser, None)._attach(copy, is_waiting=True)
        controller.on_first_part = self._turn_to

    def _turn_to(self, part: Controller) -> None:
        self._controller.compilation.on_prepared, part.compilation.on_prepared = lambda: None, self._on_prepared
        self._controller = weakref.proxy(part)

    @contextmanager
    def _running(self) -> Iterator[Publisher]:
        if self._progress:
            yield self._progress
            return
        with ExitStack() as stack:
            stack.enter_context(interruptible())
            stack.enter_context(nullcontext() if self._tuning else _postponing_full_collections())
            stack.callback(self._stop)
            self._progress = stack.enter_context(publishing())
            if self._is_waiting:  # What happened while waiting for this call is not its cost.
                self._clock, self._earlier_builds = PhaseClock(), builds_so_far()
            yield self._progress

    def _stop(self) -> None:
        self._progress, self._is_measuring = None, False
        if self._tuning and not self._is_search_due:
            self._tuning.close()

    def _on_phase(self, phase: str) -> None:
        if self._report.mode == "pending":
            self._clock.begin(phase)
        if self._progress and not self._is_measuring:
            self._progress.update(phase=phase)

    def _on_prepared(self) -> None:
        report, controller, tuning = self._report, self._controller, self._tuning
        settings, device = controller.settings, controller.torch_device
        self._clock.begin("measure")
        self._is_waiting, self._is_measuring = False, True  # The search tells its own progress.
        report.compile_seconds, report.phase_seconds = self._clock.total, self._clock.seconds
        report.mode = reporting.mode_of(controller)
        report.config_match = self._chooser.match_of(program.key for program in controller.programs)
        if tuning or report.config_match != "none":
            report.config = str(self._chooser.store.path)
        stored = [graph_in_use(program, self._chooser) for program in controller.programs]
        with self._running() as progress, torch.no_grad(), private_draws():
            subject = self._subject(progress)
            if tuning and controller.programs and controller.compilation.is_generating:
                tuning.start(settings, progress)  # One search will serve the prompt and the decoding step.
                tuning, self._is_search_due = None, True
            if tuning and controller.programs:
                _tune(tuning, subject)
            elif report.mode in ("gpu", "cpu"):
                subject.compare(BRIEF_SECONDS, QUICK_GRACE)
            reporting.add_plan(report, controller, self._chooser, subject.default_us)
        report.builds = builds_so_far() - self._earlier_builds
        report.mode = reporting.mode_of(controller)  # A check that raises gives up the compiled model.
        if (comparison := subject.comparison) and controller.programs:
            reporting.add_times(report, comparison)
            is_searched = tuning or all(entry and entry.eager_faster for entry in stored)
            if (comparison.favours_eager and is_searched) or (not settings.strict and comparison.is_loss(device)):
                reporting.prefer_eager(report, controller, comparison)

    def _on_generating(self) -> None:
        report, controller, has_step = self._report, self._controller, bool(self._controller.step_programs)
        is_due = self._is_search_due or (has_step and not self._has_searched_step)
        if not (self._tuning and is_due and controller.programs):
            return
        self._is_search_due, self._has_searched_step, builds = False, has_step, builds_so_far()
        with self._running() as progress, torch.no_grad(), private_draws():
            self._is_measuring = True
            _tune(self._tuning, subject := self._subject(progress))
            reporting.add_plan(report, controller, self._chooser, subject.default_us)
        report.builds += builds_so_far() - builds
        if subject.comparison and controller.programs:
            reporting.add_times(report, subject.comparison)

    def _subject(self, progress: Publisher) -> Subject:
        label = f"{self._report.model} {self._inputs}".strip()
        return Subject(self._controller, self._chooser, self._report, progress, self._clock, label)


def _tune(tuning: Tuning, subject: Subject) -> None:
    report, archive = subject.report, tuning.archive
    try:
        with archive.copying() if archive else nullcontext():
            tuning.run(subject)
    except KeyboardInterrupt:
        report.interrupted = True
    if report.interrupted:
        report.notes.append("The search was interrupted. This is the best so far; another run goes on from it.")
    if archive and archive.problem:
        report.notes.append(archive.problem)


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
