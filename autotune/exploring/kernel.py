"""One kernel in the explorer: its candidates, and what is known of their times."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autotune.config import KernelEntry
from autotune.search.importance import importances
from autotune.search.space import SearchSpace
from autotune.workers import Outcome
from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device
from compiler.ir.graph import Origin
from compiler.kernels.candidate import Candidate
from compiler.kernels.listing import listing

if TYPE_CHECKING:
    from optuna import Study


@dataclass(eq=False)
class ExploredKernel:
    spec: KernelSpec
    count: int
    origins: Sequence[Origin]
    device: Device
    """The GPU that it runs on or, without one, that its source is shown for."""
    current: Candidate
    trials: dict[Candidate, Outcome]
    """In the order that they were made."""

    @property
    def space(self) -> SearchSpace:
        return SearchSpace.of(self.spec, self.device)

    @property
    def times(self) -> dict[Candidate, float]:
        return {candidate: outcome.time_us for candidate, outcome in self.trials.items() if outcome.time_us}

    def source(self, candidate: Candidate) -> str:
        return listing(self.spec, candidate, self.device, self.origins)

    def untried_neighbours(self, candidate: Candidate) -> list[Candidate]:
        """The feasible candidates with no trial yet, among `candidate` and those one knob step from it."""
        space = self.space
        near = dict.fromkeys([candidate, *space.neighbours(candidate)])
        return [other for other in near if other in space and other not in self.trials]

    def importances(self, variant: str) -> dict[str, float]:
        return importances([(each.knobs, time) for each, time in self.times.items() if each.variant == variant])


def known_trials(stored: KernelEntry | None, study: Study | None) -> dict[Candidate, Outcome]:
    """A search's trials while its study is in memory, and afterwards the best few, which a config keeps."""
    trials = {timing.candidate: Outcome(timing.time_us) for timing in reversed(stored.best)} if stored else {}
    searched = {
        Candidate.of(trial.params["variant"], **trial.user_attrs["knobs"]): Outcome(
            trial.value, trial.user_attrs.get("reason")
        )
        for trial in (study.get_trials(deepcopy=False) if study else ())
        if trial.state.name in ("COMPLETE", "PRUNED")
    }
    return {candidate: outcome for candidate, outcome in trials.items() if candidate not in searched} | searched
