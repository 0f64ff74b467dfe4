"""Times one graph's plans end to end, since a kernel's winner alone is not always the winner in place."""

from __future__ import annotations

import concurrent.futures
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from autotune.config import StoredChooser
from autotune.measure import timing
from autotune.search.budget import Budget
from autotune.search.model_study import ModelStudy, Point
from autotune.search.plans import Plans
from autotune.search.sites import Race, Site, SiteLostError, Tunable
from autotune.search.stored import tunable
from compiler.kernels import registry
from compiler.support.errors import summarize
from compiler.support.units import figure

TRIAL_ROUNDS = 5
TRIAL_SECONDS = 0.12
_LEAST_STEP = 1.002  # One kernel's share of a gain is small, and the sum is judged afresh at the end.
_WORTH_RETIMING = 1.03  # Two hiccups can hide such a gain in one timing.
_SHORTLIST = 3
_CLOSE = 1.3  # A candidate this many times slower alone does not win in place.
_FIRST = "dependent_launch"  # PDL is tried first: it needs no new plan, and can win or lose.


def timing_seconds(call_seconds: float, rounds: int, wanted: float) -> float:
    """How long it takes to time two rivals, given that a round is at least one call."""
    return max(wanted, 2 * (rounds + 2) * call_seconds)


def _patience(budget: Budget) -> float:
    """How long one plan's builds may take."""
    return min(budget.seconds_left / 3, 600)


class _Trial(NamedTuple):
    point: Point
    challenger: Any
    race: Future[Race]


class ModelSearch:
    """Times plans against the best so far. Each GPU holds at most two CUDA graphs: the best's and a rival's."""

    def __init__(self, program: Tunable, chooser: StoredChooser, site: Site) -> None:
        self.program = program
        self.plans = Plans(program, chooser, site.disabled)
        self.baseline = self.best = program.executable
        self.trials = self.failures = 0
        self.notes: list[str] = []
        self.baseline_ms: float | None = None
        self.ratio = 1.0
        """The best's time over the baseline's, as the trials saw it: too hopeful to report."""
        self._chooser = chooser
        self._site = site
        self.study = self._new_study()

    def run(self, budget: Budget, trial_seconds: float, insist: bool, on_step: Callable[[], None]) -> None:
        """Run trials until the budget ends. `trial_seconds` is a first guess; `insist` forces the first trial."""
        try:
            while budget.trials_left >= 1 and (insist or trial_seconds < budget.seconds_left):
                # The first point has each kernel's winner, and the later ones are changes to it.
                width = int(min(self._site.gpus, budget.trials_left)) if self.trials else 1
                if not (points := list(itertools.islice(iter(self.study.ask, None), width))):
                    return
                earlier, seconds = self.trials, self._try(points, budget, trial_seconds, insist)
                if self.trials > earlier:
                    trial_seconds = max(seconds, (seconds + trial_seconds) / 2)
                insist = False
                on_step()
            if budget.trials_left >= 1 and not self.trials:
                self.notes.append("The budget left no time for a trial of the whole model. Give a larger one.")
        except torch.OutOfMemoryError:
            self.notes.append("GPU memory is short, so the search over whole plans ended early.")
        except SiteLostError as error:
            self.notes.append(f"The search over whole plans ended early: {error}.")
        finally:
            self.study.withdraw_pending("the search ended first")

    def confirm(self, seconds: float) -> float | None:
        """Time the finalist again and return its gain, free of the luck that may have chosen it."""
        if self.best is self.baseline:
            return None
        self.program.record(self.baseline)
        try:
            baseline, finalist = self._retime(seconds)
        except SiteLostError as error:
            self.notes.append(f"The search's best plan could not be timed again, so it is not kept: {error}.")
            return None
        self.baseline_ms = baseline.ms
        if (gain := timing.gain(baseline, finalist)) is None:
            times = f"{figure(finalist.ms)} ms against {figure(baseline.ms)} ms"
            self.notes.append(f"The search's best plan was not measurably faster when timed again ({times}).")
        else:
            self._set_baseline_aside()
        return gain

    def _retime(self, seconds: float) -> Race:
        def race() -> Race:
            return self._site.race(self.baseline, self.best, timing.ROUNDS, seconds, math.inf).result()

        baseline, finalist = race()
        if timing.gain(baseline, finalist) is not None or baseline.ms <= _WORTH_RETIMING * finalist.ms:
            return baseline, finalist
        more = race()
        return timing.Timing(baseline.samples + more[0].samples), timing.Timing(finalist.samples + more[1].samples)

    def _set_baseline_aside(self) -> None:
        """Reinstall the baseline and free its CUDA graph, since the next check needs the memory."""
        self.baseline.release()
        self.program.install(self.baseline)

    def _try(self, points: Sequence[Point], budget: Budget, trial_seconds: float, insist: bool) -> float:
        """Race each against the best, all at once. Gives the seconds that this took, builds in this process aside."""
        began, trials, results = budget.elapsed, [], []
        for point in points:
            with self._answering_for(point, budget):
                if point.disabled != self.study.best.disabled:
                    if not self._build(point, budget) or not (insist or trial_seconds < budget.seconds_left):
                        raise TimeoutError
                    began = budget.elapsed
                challenger, patience = self.plans.assemble(point), math.inf if insist else _patience(budget)
                race = self._site.race(self.best, challenger, TRIAL_ROUNDS, TRIAL_SECONDS, patience)
                trials.append(_Trial(point, challenger, race))
        for trial in trials:
            with self._answering_for(trial.point, budget):
                results.append((trial, trial.race.result()))
        self._judge(results, insist, budget)
        return budget.elapsed - began

    @contextmanager
    def _answering_for(self, point: Point, budget: Budget) -> Iterator[None]:
        try:
            yield
        except (torch.OutOfMemoryError, SiteLostError):
            raise
        except TimeoutError:
            self.study.withdraw(point, "there was no time to build it")
        except Exception as error:
            self.study.reject(point, summarize(error))
            self.failures += 1
            self._count(budget)

    def _count(self, budget: Budget) -> None:
        self.trials += 1
        budget.count_trial()

    def _judge(self, results: list[tuple[_Trial, Race]], insist: bool, budget: Budget) -> None:
        before, ratio_before = self.study.best, self.ratio
        for trial, (best, challenge) in sorted(results, key=lambda result: result[1][1].ms / result[1][0].ms):
            if self.baseline_ms is None:
                self.baseline_ms = best.ms
                self.study.tell_baseline(best.ms)
            # Relative to the best in the same race, so that drift does not reach the study.
            ratio = ratio_before * challenge.ms / best.ms
            # The kernels' own timings speak for the first plan, so it only has to be no slower.
            wins = timing.gain(best, challenge, _LEAST_STEP) is not None or (insist and ratio < ratio_before)
            leads = wins and self.study.best is before
            self.study.tell(trial.point, ratio * self.baseline_ms, leads)
            self._count(budget)
            if leads:
                self.best, self.ratio = trial.challenger, ratio
                self._set_baseline_aside()
            elif wins:
                self.study.try_again(before, trial.point)

    def _build(self, point: Point, budget: Budget) -> bool:
        """Build another plan's kernels ahead, since that can be given up and `assemble` cannot."""
        device, pick = self.program.device, self.plans.pick
        builds = [
            build
            for spec, _ in tunable(self.program.plan_for(point.disabled | self._site.disabled), device)
            for build in self._site.build(spec, pick(point, spec) or registry.suggestions(spec, device)[0])
        ]
        try:
            return not concurrent.futures.wait(builds, timeout=_patience(budget)).not_done
        finally:
            for build in builds:
                build.cancel()

    def _new_study(self) -> ModelStudy:
        program, device = self.program, self.program.device
        shortlists = []
        for spec, count in tunable(self.baseline.plan, device):
            if (stored := self._chooser.kernel(spec, device)) and stored.best:
                few = [item.candidate for item in stored.best[:_SHORTLIST] if item.time_us < _CLOSE * stored.time_us]
                shortlists.append((-count * stored.time_us, spec.signature, few))
        graph = self._chooser.graph(program.key, device)
        return ModelStudy(
            f"model-{program.key}",
            self.plans.point_of(self.baseline),
            sorted(self.plans.options, key=lambda name: (name != _FIRST, name)),
            {signature: few for _, signature, few in sorted(shortlists)},
            self._chooser.option_seeds(program.key, device),
            graph.tried if graph else (),
            zlib.crc32(program.key.encode()),
        )
