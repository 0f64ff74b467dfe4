"""One report and one search for all the modules of a job."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from autotune.config import StoredChooser
from autotune.interrupts import interruptible
from autotune.measure import timing
from autotune.measure.speedup import BRIEF_SECONDS, QUICK_GRACE, Comparison
from autotune.report.job_report import JobReport
from autotune.report.progress import publishing
from autotune.report.report import ModuleReport, Report
from autotune.search.tuning import Subject, Tuning, tune
from compiler.support.draws import private_draws
from compiler.support.errors import UsageError
from compiler.support.phase_clock import PhaseClock
from compiler.verify.accuracy import Verdict

if TYPE_CHECKING:
    from autotune.session import Session
    from compiler.engine.program import Program
    from compiler.frontend import Controller
    from compiler.frontend.jobs.job import Job, Part

_MOST_RUNS = 1000  # Of one program, as the search counts them.
_ADDED_UP = "The job's times add up each module's, as timed on its first inputs, and the time outside them."
_MOVED = (
    "{} had left the device when the search began, and so kept the default plan. Tune the job before you offload it."
)
_LATE = "{} came after the search. Another run goes on with that."


@dataclass(eq=False)
class _Member:
    part: Part
    session: Session
    steps: Comparison | None = None
    """The times of one decoding step, eager and compiled."""


class JobSession:
    def __init__(
        self, job: Job, report: JobReport, chooser: StoredChooser, tuning: Tuning | None, attach: Callable[..., Session]
    ) -> None:
        """`attach` gives a part's controller a session of its own."""
        self._job, self.report, self._chooser, self._tuning = weakref.proxy(job), report, chooser, tuning
        self._attach, self._members = attach, list[_Member]()
        self._root: _Member | None = None
        self._told: set[str] = set()
        self._unsearched: list[Controller] = []
        """Held, since a script's model may be gone by the end of its run."""
        job.on_part, job.on_watched, job.on_ended = self._on_part, self._on_watched, self._add_up
        job.on_note = self._tell
        job.report = None if job.parts else report

    def include_root(self, session: Session) -> None:
        self._root = _Member(self._job.parts[0], session)

    def _on_part(self, part: Part) -> None:
        controller: Any = part.controller()
        self._unsearched += [controller] if self._tuning else []
        self._members.append(_Member(part, self._attach(controller, self._tuning is not None)))
        self._job.report = self.report
        self._list_reports()

    def _list_reports(self) -> None:
        root = self._root
        if root and root not in self._members and root.session.report.mode != "pending":
            self._members.insert(0, root)
        self.report.reports = [(each.part.name, each.session.report) for each in self._members]

    def _on_watched(self) -> None:
        if not self._members:
            return
        self._list_reports()
        with interruptible(), torch.no_grad(), private_draws():
            if self._tuning and self._unsearched:
                self._search(self._tuning)
            for member in self._members:
                if member.part.steps and not member.steps and (controller := member.part.controller()):
                    member.steps = _compare_steps(controller)
        self._add_up()

    def _add_up(self) -> None:
        self.report.add_up()
        if self._members:
            self._add_times()

    def _tell(self, note: str) -> None:
        if note not in self._told:
            self._told.add(note)
            self.report.notes.append(note)
            self._job.report = self.report
            self._list_reports()

    def _search(self, tuning: Tuning) -> None:
        waiting, self._unsearched, report = self._unsearched, [], self.report
        members = [each for each in self._members if each.part.controller() in waiting]
        present = [each for each in members if _is_in_place(each.part.controller())]
        if moved := [each.part.name for each in members if each not in present]:
            report.notes.append(_MOVED.format(", ".join(moved)))
        subject = None
        report.add_up()
        if report.search_seconds:
            report.notes.append(_LATE.format(", ".join(each.part.name for each in members)))
        elif (parts := _Parts(present, self._job.settings, report)).programs:
            with publishing() as progress, contextlib.closing(tuning):
                tuning.start(parts.settings, progress)
                report.config = str(self._chooser.store.path)
                clock = PhaseClock.joined([each.session.clock for each in present])
                tune(tuning, subject := _JobSubject(parts, self._chooser, report, progress, clock, report.model))  # type: ignore[arg-type]
        for member in members:
            is_searched = subject is not None and member in present
            member.session.conclude(subject.default_us if subject else {}, is_searched)

    def _add_times(self) -> None:
        report, outside = self.report, 1e3 * self._job.outside_seconds
        report.modules = [row for member in self._members for row in _rows(member)]
        report.outside_ms, report.untuned_ms = outside, None
        timed = [each for each in report.modules if each.eager_ms is not None and each.compiled_ms is not None]
        if not timed or len(timed) < len(report.modules):
            report.eager_ms = report.compiled_ms = report.speedup = report.slowdown = None
            return
        report.eager_ms = outside + sum(each.eager_ms or 0.0 for each in timed)
        report.compiled_ms = outside + sum(each.compiled_ms or 0.0 for each in timed)
        own = [each for member in self._members for each in (member.session.report, member.steps) if each]
        ratio = report.eager_ms / report.compiled_ms
        report.speedup = ratio if ratio > timing.LEAST_GAIN and any(each.speedup for each in own) else None
        report.slowdown = 1 / ratio if 1 / ratio > timing.LEAST_GAIN and any(each.slowdown for each in own) else None
        self._tell(_ADDED_UP)


def _rows(member: _Member) -> list[ModuleReport]:
    part, report = member.part, member.session.report
    if (controller := part.controller()) and controller.compilation.was_declined:  # Its children stand for it.
        return []
    calls = part.calls or sum(report.calls.values())  # Another thread's are not watched.
    after = report.eager_ms if report.mode == "eager" else report.compiled_ms
    rows = [ModuleReport(part.name, report.mode, calls, *(ms and calls * ms for ms in (report.eager_ms, after)))]
    if part.steps:
        times = [part.steps * each.ms for each in (steps.eager, steps.compiled)] if (steps := member.steps) else []
        rows.append(ModuleReport(f"{part.name}, decoding steps", report.mode, part.steps, *times))
    return rows


def _is_in_place(controller: Any) -> bool:
    try:
        for program in controller.programs:
            program.inputs.require_weights()
    except UsageError:
        return False
    return True


def _compare_steps(controller: Controller) -> Comparison | None:
    if controller.settings.executor == "interpreter" or not controller.step_programs:
        return None
    with contextlib.suppress(torch.OutOfMemoryError), controller.trial_steps() as calls:
        rivals = {"eager": calls.eager, "compiled": calls.compiled}
        timings = timing.time_calls(rivals, controller.torch_device, limit=BRIEF_SECONDS, grace=QUICK_GRACE)
        return Comparison(timings["eager"], timings["compiled"], None)
    return None


class _Parts:
    """Stands in for one model's `Controller` in a search."""

    def __init__(self, members: Sequence[_Member], settings: Any, report: Report) -> None:
        pairs = [(member, member.part.controller()) for member in members]
        self._controllers = {member: each for member, each in pairs if each and each.programs}
        self.members, self.settings, self.report = list(self._controllers), settings, report
        devices = [each.torch_device for each in self._controllers.values()]
        self.torch_device = max(devices, key=lambda device: device.type == "cuda", default=torch.device("cpu"))

    @property
    def programs(self) -> list[Program]:
        return [program for each in self._controllers.values() for program in each.programs]

    @property
    def searched_programs(self) -> list[Program]:
        """Each as often as the job runs it, so that the search's time goes where the job's does."""
        scale = max(1.0, max(member.part.calls for member in self.members) / _MOST_RUNS)
        runs = {member: math.ceil(max(member.part.calls, 1) / scale) for member in self.members}
        return [
            program for member, each in self._controllers.items() for program in each.searched_programs * runs[member]
        ]

    def check(self) -> Verdict:
        verdicts = [each.check() for each in self._controllers.values()]
        return max(verdicts, key=lambda verdict: (not verdict.right, verdict.error))


class _JobSubject(Subject):
    def compare(self, seconds: float, grace: float = 0.0) -> None:
        """Time one call of each module and add them up, which is what a round of the search costs."""
        members: list[_Member] = self.controller.members  # type: ignore[attr-defined]
        found = [each.session.compare(seconds / len(members), grace) for each in members]
        if timed := [each for each in found if each]:
            sides = [[each.eager for each in timed], [each.compiled for each in timed]]
            eager, compiled = (
                timing.Timing(tuple(map(sum, zip(*(each.samples for each in side), strict=False)))) for side in sides
            )
            self.comparison = Comparison(eager, compiled, None)
