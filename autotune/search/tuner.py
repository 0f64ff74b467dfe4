"""One whole search: kernels, then each graph, then a new timing and a check of the finalists."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from autotune.config import ConfigSaveError, GraphEntry, StoredChooser
from autotune.measure import timing
from autotune.report.progress import Publisher
from autotune.report.report import Report
from autotune.search import studies
from autotune.search.budget import Budget
from autotune.search.costs import Costs
from autotune.search.kernel_level import KernelLevel, default_us
from autotune.search.kernel_search import KernelSearch
from autotune.search.model_search import TRIAL_ROUNDS, TRIAL_SECONDS, ModelSearch, timing_seconds
from autotune.search.sites import Site, Tunable
from autotune.search.stored import unfinished_kernels

if TYPE_CHECKING:
    from autotune.search.archive import Archivable, Archive

_MODEL_SHARE = 0.2
_FINAL_SECONDS = 0.6
_CHECKPOINT_SECONDS = 15.0


class Tuner:
    """Installs the winners, records them in the chooser's store, and writes its counts to the report."""

    def __init__(
        self,
        site: Site,
        chooser: StoredChooser,
        report: Report,
        progress: Publisher,
        budget: Budget,
        costs: Costs,
        archive: Archive | None = None,
    ) -> None:
        self.default_us: dict[str, float] = {}
        self._site = site
        self._chooser = chooser
        self._report = report
        self._progress = progress
        self._budget = budget
        self._costs = costs
        self._archive = archive
        self._trial_seconds = costs.assemble + timing_seconds(costs.call, TRIAL_ROUNDS, TRIAL_SECONDS)
        self._final_seconds = timing_seconds(costs.call, timing.ROUNDS, min(_FINAL_SECONDS, budget.seconds_left / 10))
        self._complete = True

    def run(self, programs: Sequence[Tunable], reserve: float = 0.0) -> dict[Tunable, GraphEntry]:
        """Tune one call's programs, listed once for each run, leaving `reserve` seconds. Returns entries to record."""
        reserve += self._final_seconds + self._costs.check + self._costs.assemble / 4  # To recapture the baseline.
        searches: list[ModelSearch] = []
        with studies.quiet():
            with self._interruptible():
                self._search_kernels(programs, *self._left_for_graphs(programs, reserve))
            self._complete &= not self._report.interrupted
            with self._interruptible():
                self._search_graphs(programs, searches, reserve)
            gains: dict[ModelSearch, float] = {}
            with self._interruptible():
                gains = self._install_winners(searches)
        for search in searches:
            self._report.model_trials += search.trials
            self._report.failed_trials += search.failures
            self._report.notes += [note for note in search.notes if note not in self._report.notes]
            self._report.studies[search.study.study.study_name] = search.study.study
        if gains:
            before = {search: (search.baseline_ms or 0.0) * programs.count(search.program) for search in searches}
            after = sum(ms / gains.get(search, 1.0) for search, ms in before.items())
            self._report.tuning_gain = sum(before.values()) / after
        return {search.program: self._entry(search, gains.get(search, 1.0)) for search in searches}

    def run_kernels(self, programs: Sequence[Tunable]) -> None:
        """Tune the kernels only, for where whole plans cannot be timed."""
        with studies.quiet(), self._interruptible():
            self._search_kernels(programs, spare_seconds=0.0, spare_trials=0)

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._report.interrupted = True

    def _left_for_graphs(self, programs: Sequence[Tunable], reserve: float) -> tuple[float, float]:
        """The seconds and trials that the kernel search must leave for the model search."""
        limits = self._budget.limits
        share = _MODEL_SHARE * limits.seconds if limits.seconds < math.inf else 0.0
        trials = max(len(set(programs)), limits.trials // 5) if limits.trials < math.inf else 0
        return reserve + max(share, self._trial_seconds), trials

    def _search_kernels(self, programs: Sequence[Tunable], spare_seconds: float, spare_trials: float) -> None:
        whole, site, device = self._budget, self._site, self._site.device
        programs = [program for program in programs if program.device == device]
        if not (uses := unfinished_kernels(programs, self._chooser, whole.limits)):
            return
        level = KernelLevel(uses, device, self._chooser)
        budget = whole.part(whole.seconds_left - spare_seconds, whole.trials_left - spare_trials)
        saved_at = 0.0

        def on_step() -> None:
            nonlocal saved_at
            self._publish("kernels", max(self._costs.call * 1e3 - level.saved_us / 1e3, self._costs.call * 1e2))
            if budget.elapsed > saved_at + _CHECKPOINT_SECONDS:  # A killed process loses little.
                saved_at = budget.elapsed
                level.record(None, site.versions)
                self._save()

        for kernel in level.kernels:
            spec = kernel.spec
            self._keep(kernel.study, f"{spec.label} {spec.signature}", "microseconds", sizes=spec.sizes)
        worker, effort = site.open_worker(), None
        try:
            KernelSearch(level.kernels, worker, site.build, site.builders, budget, site.depth).run(on_step)
            exhausted = all(kernel.idle for kernel in level.kernels)
            effort = whole.limits.effort if budget.trials or exhausted else None
        finally:
            level.record(effort, site.versions)
            self._report.kernel_trials = budget.trials
            for kernel in level.kernels:
                self._report.failed_trials += kernel.failures
                self._report.studies[kernel.spec.signature] = kernel.study.study
                if time := default_us(kernel):
                    self.default_us[kernel.spec.signature] = time
            worker.close()
            self._save()
        obstacles = level.obstacles()
        self._complete = effort is not None and not obstacles
        if effort is None and not obstacles:
            obstacles = ["The budget ran out before any kernel was timed. Give a larger one."]
        self._report.notes += obstacles

    def _search_graphs(self, programs: Sequence[Tunable], searches: list[ModelSearch], reserve: float) -> None:
        runs = Counter(programs)
        weights = {program: count * len(program.executable.plan.call_steps) or 1 for program, count in runs.items()}
        # Without a first trial, what the kernel search found would go unused.
        insist = self._report.kernel_trials > 0
        # The lightest first: what they leave goes to the heavier ones.
        for program in sorted(weights, key=weights.__getitem__):
            search = ModelSearch(program, self._chooser, self._site)
            searches.append(search)
            self._keep(search.study, f"{self._report.model} {program.key}", "milliseconds")
            share = weights[program] / sum(weights.values())
            del weights[program]
            trials = self._budget.trials_left * share
            budget = self._budget.part(
                (self._budget.seconds_left - reserve) * share, 1 if self._report.interrupted else max(trials, 1)
            )
            if insist or not self._report.interrupted:
                on_step = partial(self._publish_graph, search)
                on_step()
                search.run(budget, self._trial_seconds / len(runs), insist, on_step)

    def _install_winners(self, searches: Sequence[ModelSearch]) -> dict[ModelSearch, float]:
        finalists = [search for search in searches if search.best is not search.baseline]
        self._publish("measure")
        gains = {search: gain for search in finalists if (gain := search.confirm(self._final_seconds / len(finalists)))}
        problem: str | None = "its check was interrupted"
        try:
            for search in gains:
                search.program.install(search.best)
            problem = self._site.check() if gains else None
        finally:
            if problem and gains:
                for search in gains:
                    search.program.install(search.baseline)
                self._report.notes.append(f"The fastest plan was dropped: {problem}.")
        if problem:
            self._site.check()  # So that the errors in the report are those of the plan in use.
        return {} if problem else gains

    def _entry(self, search: ModelSearch, gain: float) -> GraphEntry:
        program, executable = search.program, search.program.executable
        stored = self._chooser.graph(program.key, program.device)
        finished = self._complete and not self._report.interrupted
        return GraphEntry(
            key=program.key,
            time_us=1e3 * search.baseline_ms / gain if search.baseline_ms else 1e6 * self._costs.call,
            disabled=search.plans.point_of(executable).disabled,
            picks=search.plans.stored_picks(executable),
            finished=finished,
            budget_s=max(self._budget.limits.effort if finished else 0.0, stored.budget_s if stored else 0.0),
            tuned_with=self._site.versions,
            # A finalist that an interrupt kept from its last timing deserves another trial.
            tried=frozenset(search.study.tried - ({search.study.best.digest} if self._report.interrupted else set())),
        )

    def _keep(self, study: Archivable, title: str, unit: str, **attributes: object) -> None:
        if self._archive:
            self._archive.add(study, f"{title} on {self._site.device.name}", unit=unit, **attributes)

    def _save(self) -> None:
        try:
            self._chooser.store.save()
        except ConfigSaveError:
            return  # The results stay in the store, and the last save reports what is wrong.

    def _publish_graph(self, search: ModelSearch) -> None:
        self._publish("model", self._costs.call * 1e3 - (search.baseline_ms or 0.0) * (1 - search.ratio))

    def _publish(self, phase: str, best_ms: float | None = None) -> None:
        budget = self._budget
        self._progress.update(
            phase=phase,
            fraction=budget.fraction,
            remaining=_seconds_left(budget),
            stopping=self._report.interrupted,
            trials=budget.trials,
            baseline_ms=self._costs.call * 1e3,
            **({} if best_ms is None else {"best_ms": best_ms}),
        )


def _seconds_left(budget: Budget) -> float | None:
    """The search's remaining time, by its clock or by its trials at their pace so far. None if unknown."""
    at_this_pace = budget.elapsed / budget.trials * max(budget.trials_left, 0) if budget.trials else math.inf
    seconds = min(budget.seconds_left, at_this_pace)
    return seconds if seconds < math.inf else None
