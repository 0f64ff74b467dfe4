"""Runs all kernel studies at once. Building is the bottleneck, so the pool is kept full while the worker times."""

from __future__ import annotations

import contextlib
import math
import queue
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from autotune.search.budget import Budget
from autotune.search.kernel_study import KernelStudy
from autotune.workers import Outcome, Worker
from compiler.engine.bench import SPILLS
from compiler.fusion.spec import KernelSpec
from compiler.kernels.candidate import Candidate
from compiler.support.errors import summarize

Builder = Callable[[KernelSpec, Candidate], Sequence[Future[Any]]]

_TIMING_SECONDS = 0.05
_FIRST_COSTS = {"pointwise": 0.2, "reduction": 0.3}  # Seconds to build, until measured. A GEMM takes about one.
_SURVEY = 4  # Defaults that wait for the worker. They are built already, so they fill its idle time.
_POLL_SECONDS = 0.1
_LEAST_TRIALS = 4
_UNTIMED = 3.0  # A default's usual distance from the floor.
_DOUBT = 0.03  # The floor is an estimate, so a kernel that seems to be on it keeps a little at stake.


@dataclass(eq=False)
class TunedKernel:
    """A study, with what decides its share of the time."""

    spec: KernelSpec
    count: int
    floor_us: float
    study: KernelStudy
    seconds: float = 0.0
    trials: int = 0
    failures: int = 0
    untestable: str | None = None
    idle: bool = False
    """It has nothing to propose until another result comes in."""
    siblings: list[TunedKernel] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return (self.seconds + _FIRST_COSTS.get(self.spec.kind, 1.0)) / (self.trials + 1)

    @property
    def stake_us(self) -> float:
        """How much of one call's time tuning this kernel could still save."""
        best = self.study.best_us
        time = _UNTIMED * self.floor_us if best is None else best
        return self.count * max(time - self.floor_us, _DOUBT * time)

    @property
    def claim(self) -> float:
        """Scheduling priority: the time that tuning could still save, for each second spent on this kernel."""
        seconds = self.seconds + self.cost * (len(self.study.pending) + 1)
        return self.stake_us / seconds

    @property
    def is_open(self) -> bool:
        return not self.idle and self.untestable is None


@dataclass(eq=False)
class _Trial:
    kernel: TunedKernel
    candidate: Candidate
    began: float
    builds: Sequence[Future[Any]]


class KernelSearch:
    def __init__(
        self,
        kernels: Sequence[TunedKernel],
        worker: Worker,
        build: Builder,
        capacity: int,
        budget: Budget,
        depth: int = 4,
    ) -> None:
        """`capacity` builds run at once, and the worker holds `depth` trials."""
        # A kernel's first trial only times its default, so a small budget of trials goes to few kernels.
        most = max(1, int(min(budget.trials_left / _LEAST_TRIALS, len(kernels))))
        self._kernels = sorted(kernels, key=lambda kernel: -kernel.claim)[:most]
        self._worker = worker
        self._depth = depth
        self._build = build
        self._budget = budget
        self._most_building = capacity + max(1, capacity // 4)
        self._building: list[_Trial] = []
        self._built: deque[_Trial] = deque()
        self._timing: dict[Future[Outcome], _Trial] = {}
        self._last_fed: TunedKernel | None = None
        self._wakeups: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._survey = deque(self._kernels)  # Timing every default finds one that is far slower than it should be.
        for kernel in kernels:
            others = [other for other in kernels if other is not kernel and other.spec.kind == kernel.spec.kind]
            kernel.siblings = sorted(others, key=lambda other: _distance(kernel.spec, other.spec))[:2]

    def run(self, on_step: Callable[[], None] = lambda: None) -> None:
        try:
            while not self._budget.spent:
                self._collect()
                self._feed_worker()
                self._propose()
                self._feed_worker()
                on_step()
                if not self._in_flight:
                    break
                self._wait()
        finally:
            self._abandon()

    @property
    def _in_flight(self) -> int:
        return len(self._building) + len(self._built) + len(self._timing)

    def _wait(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=min(_POLL_SECONDS, self._budget.seconds_left))
            while True:
                self._wakeups.get_nowait()

    def _collect(self) -> None:
        for trial in [trial for trial in self._building if all(build.done() for build in trial.builds)]:
            self._building.remove(trial)
            trial.kernel.seconds += self._budget.elapsed - trial.began
            if any(build.cancelled() for build in trial.builds):
                self._record(trial, Outcome(reason="its build was cancelled", untestable=True))
            elif error := next(filter(None, (build.exception() for build in trial.builds)), None):
                self._record(trial, Outcome(reason=summarize(error)))
            else:
                self._built.append(trial)
        self._collect_times()

    def _collect_times(self) -> None:
        for future in [future for future in self._timing if future.done()]:
            self._record(self._timing.pop(future), future.result())

    def _record(self, trial: _Trial, outcome: Outcome) -> None:
        kernel = trial.kernel
        if outcome.untestable:
            kernel.untestable = outcome.reason or "it cannot be timed"
            kernel.study.withdraw(trial.candidate, kernel.untestable)
            return
        kernel.study.tell(trial.candidate, outcome)
        kernel.seconds += _TIMING_SECONDS + outcome.build_seconds
        kernel.trials += 1
        kernel.failures += outcome.time_us is None and outcome.reason != SPILLS
        kernel.idle = False
        self._budget.count_trial()

    def _feed_worker(self) -> None:
        while self._built and len(self._timing) < self._depth:
            # The worker may have room for one kernel's test data only.
            trial = next((trial for trial in self._built if trial.kernel is self._last_fed), self._built[0])
            self._built.remove(trial)
            self._last_fed = trial.kernel
            if reason := trial.kernel.untestable:
                trial.kernel.study.withdraw(trial.candidate, reason)
                continue
            future = self._worker.submit(trial.kernel.spec, trial.candidate)
            self._timing[future] = trial
            future.add_done_callback(self._wakeups.put)

    def _propose(self) -> None:
        while self._survey and len(self._built) < _SURVEY and self._has_room(1 + _SURVEY):
            kernel = self._survey.popleft()
            if kernel.is_open and not kernel.study.tried and not kernel.study.pending:
                self._begin(kernel)
        while self._has_room():
            seconds = self._budget.seconds_left
            ready = (kernel for kernel in self._kernels if kernel.is_open and kernel.cost < seconds)
            if (chosen := max(ready, key=lambda kernel: kernel.claim, default=None)) is None:
                return
            self._begin(chosen)

    def _has_room(self, extra: int = 0) -> bool:
        return (
            len(self._building) < self._most_building + extra
            and len(self._built) < 4 * self._most_building
            and self._in_flight + 1 <= self._budget.trials_left
        )

    def _begin(self, kernel: TunedKernel) -> None:
        hints = [other.study.ranking()[0] for other in kernel.siblings if len(other.study.times) > 3]
        if (candidate := kernel.study.ask(hints)) is None:
            kernel.idle = True
            return
        trial = _Trial(kernel, candidate, self._budget.elapsed, self._build(kernel.spec, candidate))
        self._building.append(trial)
        for build in trial.builds:
            build.add_done_callback(self._wakeups.put)
        if not trial.builds:
            self._wakeups.put(Future())

    def _abandon(self) -> None:
        for trial in self._building:
            for build in trial.builds:
                build.cancel()
        self._collect_times()
        for kernel in self._kernels:
            for candidate in list(kernel.study.pending):
                kernel.study.withdraw(candidate, "the search ended first")


def _distance(spec: KernelSpec, other: KernelSpec) -> float:
    names = spec.sizes.keys() | other.sizes.keys()
    return sum(abs(math.log(max(spec.sizes.get(name, 1), 1) / max(other.sizes.get(name, 1), 1))) for name in names)
