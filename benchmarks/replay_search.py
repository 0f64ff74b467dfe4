"""Replay the kernel search on recorded GPU timings, beside random search. It needs no GPU.

python -m benchmarks.replay_search
"""

from __future__ import annotations

import json
import math
import random
import statistics
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.search.kernel_study import KernelStudy
from autotune.search.space import SearchSpace
from autotune.workers import Outcome
from benchmarks.recorded_station import RECORDED
from compiler.kernels.candidate import Candidate

TRIALS = 40
CLOSE = 1.05
_IN_FLIGHT = 4  # As in a real search, a proposal does not know the results of the last few.


@dataclass(frozen=True)
class Recording:
    space: SearchSpace
    times_us: dict[Candidate, float | None]
    """Every feasible candidate's time, or None if it failed."""

    @staticmethod
    def read(path: Path) -> Recording:
        data = json.loads(path.read_bytes())
        times = {_candidate(text): time for text, time in data["times_us"].items()}
        space = SearchSpace(
            {variant: {name: tuple(knobs[name]) for name in knobs} for variant, knobs in data["spaces"].items()},
            [_candidate(text) for text in data["suggestions"]],
            lambda candidate: None if candidate in times else "infeasible",
        )
        return Recording(space, times)

    def without_cost_model(self) -> Recording:
        """The same with no suggestion but the default."""
        return replace(self, space=replace(self.space, suggestions=self.space.suggestions[:1]))

    def search(self, seed: int, trials: int = TRIALS) -> float:
        """The time of the best candidate found, over the best there is."""
        study = KernelStudy("replay", self.space, seed=seed)
        in_flight: deque[Candidate] = deque()
        for done in range(trials):
            while len(in_flight) < min(_IN_FLIGHT, trials - done) and (candidate := study.ask()):
                in_flight.append(candidate)
            if in_flight:
                oldest = in_flight.popleft()
                study.tell(oldest, Outcome(self.times_us[oldest]))
        return self._excess(list(study.tried))

    def random_search(self, seed: int, trials: int = TRIALS) -> float:
        """Random search, for comparison. It begins with the default, and draws feasible candidates, each once."""
        default = self.space.suggestions[0]
        others = [candidate for candidate in self.times_us if candidate != default]
        return self._excess([default, *random.Random(seed).sample(others, min(trials - 1, len(others)))])

    def _excess(self, tried: list[Candidate]) -> float:
        found = min(self.times_us[candidate] or math.inf for candidate in tried)
        return found / min(filter(None, self.times_us.values()))


def _candidate(text: str) -> Candidate:
    variant, *settings = text.split()
    return Candidate.of(variant, **{name: int(value) for name, value in (each.split("=") for each in settings)})


def main() -> None:
    seeds = range(50)
    print(f"After {TRIALS} trials: the mean excess over the best time, and the share of {len(seeds)} runs within 5%.\n")
    print("| Kernel | Candidates | Search | Search without the cost model | Random search |\n|---|---|---|---|---|")
    for path in sorted(RECORDED.glob("*.json")):
        recording = Recording.read(path)
        cells = []
        for method in (recording.search, recording.without_cost_model().search, recording.random_search):
            ratios = [method(seed) for seed in seeds]
            cells.append(f"{statistics.mean(ratios) - 1:.1%}, {statistics.mean(r <= CLOSE for r in ratios):.0%}")
        print(f"| {path.stem} | {len(recording.times_us)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
