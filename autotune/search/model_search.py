"""Times one graph's plans end to end, since a kernel's winner alone is not always the winner in place."""

from __future__ import annotations

import concurrent.futures
import zlib
from collections.abc import Callable

import torch

from autotune import timing
from autotune.budget import Budget
from autotune.config import StoredChooser
from autotune.search.model_study import ModelStudy, Point
from autotune.search.plans import Plans
from autotune.stored import tunable
from compiler import kernels
from compiler.errors import summarize
from compiler.program import Program
from compiler.runtime.executable import Executable
from compiler.runtime.selection import start_builds

TRIAL_ROUNDS = 5
TRIAL_SECONDS = 0.12
_LEAST_STEP = 1.002  # One kernel's share of a gain is small, and the sum is judged afresh at the end.
_WORTH_RETIMING = 1.03  # Two hiccups can hide such a gain in one timing.
_SHORTLIST = 3
_CLOSE = 1.3  # A candidate this many times slower alone does not win in place.
_FIRST = "dependent_launch"  # It keeps the plan, and swings the time either way.


def timing_seconds(call_seconds: float, rounds: int, wanted: float) -> float:
    """How long it takes to time two rivals, given that a round is at least one call."""
    return max(wanted, 2 * (rounds + 2) * call_seconds)


class ModelSearch:
    """Holds two CUDA graphs at the most: the best plan's so far, and its rival's."""

    def __init__(
        self, program: Program, chooser: StoredChooser, user_disabled: frozenset[str], device: torch.device
    ) -> None:
        self.program = program
        self.plans = Plans(program, chooser, user_disabled)
        self.baseline = self.best = program.executable
        self.trials = self.failures = 0
        self.notes: list[str] = []
        self.baseline_ms: float | None = None
        self.ratio = 1.0
        """The best's time over the baseline's, as the trials saw it: too hopeful to report."""
        self._chooser = chooser
        self._user_disabled = user_disabled
        self._device = device
        self.study = self._new_study()

    def run(self, budget: Budget, trial_seconds: float, insist: bool, on_step: Callable[[], None]) -> None:
        """`trial_seconds` is a guess until a trial has shown it. `insist` runs the first trial whatever the time."""
        try:
            while budget.trials_left >= 1 and (insist or trial_seconds < budget.seconds_left):
                if (point := self.study.ask()) is None:
                    return
                if (seconds := self._try(point, budget, trial_seconds, insist)) is not None:
                    trial_seconds = max(seconds, (seconds + trial_seconds) / 2)
                    self.trials += 1
                    budget.count_trial()
                insist = False
                on_step()
            if budget.trials_left >= 1 and not self.trials:
                self.notes.append("The budget left no time for a trial of the whole model. Give a larger one.")
        except torch.OutOfMemoryError:
            self.notes.append("GPU memory is short, so the search over whole plans ended early.")
        finally:
            self.study.withdraw_pending("the search ended first")

    def confirm(self, seconds: float) -> float | None:
        """The finalist's gain in a new timing, free of the luck that may have chosen it."""
        if self.best is self.baseline:
            return None
        self.program.record(self.baseline)
        baseline, finalist = self._race(self.baseline, self.best, timing.ROUNDS, seconds)
        if timing.gain(baseline, finalist) is None and baseline.ms > _WORTH_RETIMING * finalist.ms:
            more = self._race(self.baseline, self.best, timing.ROUNDS, seconds)
            baseline, finalist = (
                timing.Timing(a.samples + b.samples) for a, b in zip((baseline, finalist), more, strict=True)
            )
        self.baseline_ms = baseline.ms
        if (gain := timing.gain(baseline, finalist)) is None:
            times = f"{finalist.ms:.3g} ms against {baseline.ms:.3g} ms"
            self.notes.append(f"The search's best plan was not measurably faster when timed again ({times}).")
        else:
            self._set_baseline_aside()
        return gain

    def _set_baseline_aside(self) -> None:
        """Its CUDA graph would hold a call's memory while the next check needs the most."""
        self.baseline.release()
        self.program.install(self.baseline)

    def _try(self, point: Point, budget: Budget, trial_seconds: float, insist: bool) -> float | None:
        """The seconds that the trial took, builds aside, or None if there was no time for it."""
        began = budget.elapsed
        try:
            if point.disabled != self.study.best.disabled:
                built = self._build(point, budget)
                if not built or not (insist or trial_seconds < budget.seconds_left):
                    self.study.withdraw_pending("there was no time to build it")
                    return None
                began = budget.elapsed
            challenger = self.plans.assemble(point)
            best, challenge = self._race(self.best, challenger, TRIAL_ROUNDS, TRIAL_SECONDS)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.study.reject(point, summarize(error))
            self.failures += 1
            return budget.elapsed - began
        if self.baseline_ms is None:
            self.baseline_ms = best.ms
            self.study.tell_baseline(best.ms)
        # Relative to the best in the same race, so that drift does not reach the study.
        ratio = self.ratio * challenge.ms / best.ms
        # The kernels' own timings speak for the first plan, so it only has to be no slower.
        wins = timing.gain(best, challenge, _LEAST_STEP) is not None or (insist and ratio < self.ratio)
        self.study.tell(point, ratio * self.baseline_ms, wins)
        if wins:
            self.best, self.ratio = challenger, ratio
            self._set_baseline_aside()
        return budget.elapsed - began

    def _race(self, first: Executable, second: Executable, rounds: int, seconds: float) -> list[timing.Timing]:
        calls = {"first": first.replay, "second": second.replay}
        return list(timing.time_calls(calls, self._device, rounds, seconds / (2 * (rounds + 2))).values())

    def _build(self, point: Point, budget: Budget) -> bool:
        """Build another plan's kernels ahead, since that can be given up and `assemble` cannot."""
        device, pick = self.program.device, self.plans.pick
        builds = [
            build
            for spec, _ in tunable(self.program.plan_for(point.disabled | self._user_disabled), device)
            for build in start_builds(spec, pick(point, spec) or kernels.suggestions(spec, device)[0], device)
        ]
        try:
            return not concurrent.futures.wait(builds, timeout=min(budget.seconds_left / 3, 600)).not_done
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
