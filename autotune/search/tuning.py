"""What follows a compilation in `autotune`: a search on the model's own device. A fleet has a `Tuning` of its own."""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

import torch

from autotune.config import ConfigSaveError, ConfigWarning, GraphEntry, StoredChooser
from autotune.measure.speedup import FULL_SECONDS, QUICK_GRACE, QUICK_SECONDS, Comparison, compare_with_eager
from autotune.report.progress import Publisher
from autotune.report.report import Report
from autotune.search.budget import Budget, Limits
from autotune.search.costs import costs_of, refined
from autotune.search.stored import finished_note, graph_in_use, is_finished
from autotune.workers import Worker
from autotune.workers.local import LocalWorker
from compiler.build import has_triton
from compiler.support.errors import ShardedError, summarize

if TYPE_CHECKING:
    from autotune.search.archive import Archive
    from autotune.search.sites import Tunable
    from compiler.engine.program import Program
    from compiler.engine.settings import Settings
    from compiler.frontend import Controller
    from compiler.support.phase_clock import PhaseClock

_NO_FAULTS = {
    torch.OutOfMemoryError: "memory is short.",
    ShardedError: "its weights have memory only during a call. Tune it before it is sharded.",
}


@dataclass
class Subject:
    """A model that has just been compiled, and what has been measured of it."""

    controller: Controller
    chooser: StoredChooser
    report: Report
    progress: Publisher
    clock: PhaseClock
    label: str
    comparison: Comparison | None = None
    default_us: dict[str, float] = field(default_factory=dict)
    """By signature: the time alone of each default that the search timed."""

    def compare(self, seconds: float, grace: float = 0.0) -> None:
        self.progress.update(phase="measure")
        try:
            self.comparison = compare_with_eager(self.controller, seconds, grace, self.comparison)
        except Exception as error:
            cause = next((cause for kind, cause in _NO_FAULTS.items() if isinstance(error, kind)), None)
            if self.controller.settings.strict and not cause:
                raise
            cause = cause or f"repeating its call failed: {summarize(error)}"
            self.report.notes.append(f"The model was not timed, since {cause}")

    def tell_not_saved(self, reason: str) -> None:
        self.report.save_error = reason
        self.report.notes.append(reason)
        warnings.warn(reason, ConfigWarning, stacklevel=3)


class Tuning(Protocol):
    archive: Archive | None

    def start(self, settings: Settings, progress: Publisher) -> None:
        """Get workers ready while the model, or its decoding step, is captured. `run` may come without it."""

    def run(self, subject: Subject) -> None: ...

    def close(self) -> None: ...


def tune(tuning: Tuning, subject: Subject) -> None:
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


class LocalTuning:
    def __init__(self, limits: Limits, archive: Archive | None) -> None:
        self._limits, self.archive = limits, archive
        self._worker: LocalWorker | None = None

    def start(self, settings: Settings, progress: Publisher) -> None:
        if settings.executor == "auto" and torch.cuda.is_initialized() and has_triton():
            self._worker = self._worker or LocalWorker()

    def run(self, subject: Subject) -> None:
        if subject.report.mode == "interpreter":
            subject.report.notes.append("Nothing was searched: the interpreter's time says nothing of a GPU's.")
            return
        subject.compare(QUICK_SECONDS, QUICK_GRACE)
        if subject.comparison is None:
            return
        programs = subject.controller.searched_programs
        stored = {program: graph_in_use(program, subject.chooser) for program in programs}
        if unfinished := [program for program in programs if not is_finished(stored[program], self._limits)]:
            self._search(subject, unfinished, subject.comparison)
        else:
            subject.report.notes.append(finished_note(stored.values()))

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def _search(self, subject: Subject, programs: list[Program], before: Comparison) -> None:
        budget = Budget(self._limits)  # The imports count too.
        from autotune.search.sites import LocalSite
        from autotune.search.tuner import Tuner  # Optuna takes most of a second to import.

        controller, report, store = subject.controller, subject.report, subject.chooser.store
        if report.mode == "cpu":
            report.notes.append("Without a GPU, only the graph's options were searched, by real CPU time.")
        report.untuned_ms = before.compiled.ms
        enough = 8e-3 * (before.eager.ms + before.compiled.ms)  # For a warm-up and five rounds.
        seconds = max(min(FULL_SECONDS, budget.limits.seconds / 10), QUICK_SECONDS, enough)
        costs = costs_of(subject.clock, before.compiled.ms / 1e3, before.eager.ms / 1e3)
        costs = refined(costs, programs, budget, before.eager.ms / 1e3)
        site = LocalSite(controller, lambda: self._open_worker(controller.torch_device))
        tuner = Tuner(site, subject.chooser, report, subject.progress, budget, costs, self.archive)
        subject.default_us = tuner.default_us
        entries: dict[Tunable, GraphEntry] = {}
        try:
            with torch.autocast(controller.torch_device.type, enabled=False):  # A first call may come under it.
                entries = tuner.run(programs, reserve=seconds)
            if report.tuning_gain or (before.speedup is None and budget.seconds_left > seconds / 2):
                subject.compare(seconds)
        finally:
            eager_faster = (subject.comparison or before).favours_eager
            formats = {each.key: each.narrowing.stored for each in programs if each.narrowing}
            for program, entry in entries.items():
                store.record(
                    program.device,
                    replace(entry, label=subject.label, eager_faster=eager_faster, formats=formats.get(entry.key)),
                )
            try:
                store.save()
            except ConfigSaveError as error:
                subject.tell_not_saved(str(error))
            report.search_seconds = budget.elapsed

    def _open_worker(self, device: torch.device) -> Worker:
        self._worker = self._worker or LocalWorker()
        self._worker.device = str(device)
        return self._worker
