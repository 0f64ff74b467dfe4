"""How long the steps take that a search cannot stop halfway, as the first compilation showed."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass

_REFERENCE = 12  # A check's runs of the model, one of them in higher precision, counted in eager calls.


@dataclass(frozen=True)
class Costs:
    """Seconds for one call, for assembling another plan from built kernels, and for checking the whole model."""

    call: float
    assemble: float
    check: float


class PhaseClock:
    def __init__(self) -> None:
        self._marks: list[tuple[str, float]] = []

    def begin(self, phase: str) -> None:
        self._marks.append((phase, time.monotonic()))

    @property
    def total(self) -> float:
        """Of the phases that have ended."""
        return self._marks[-1][1] - self._marks[0][1]

    @property
    def seconds(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for phase, seconds in self._spans():
            totals[phase] = totals.get(phase, 0.0) + seconds
        return totals

    def _spans(self) -> list[tuple[str, float]]:
        return [(phase, ended - began) for (phase, began), (_, ended) in itertools.pairwise(self._marks)]

    def costs(self, call_seconds: float, eager_seconds: float) -> Costs:
        spans = self._spans()
        # The last phase compares the whole model's outputs. The checks before it are the plans' own.
        check = (spans.pop()[1] if spans else 0.0) + _REFERENCE * eager_seconds
        return Costs(call_seconds, sum(seconds for phase, seconds in spans if phase in ("plan", "check")), check)
