"""Times the phases of a compilation or a load."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence


class PhaseClock:
    """Each phase ends when the next begins. Only those that have ended count."""

    def __init__(self) -> None:
        self._marks: list[tuple[str, float]] = []

    @staticmethod
    def joined(clocks: Sequence[PhaseClock]) -> PhaseClock:
        """As if all had been one compilation, with their last phases last."""
        every, joined, now = [clock.spans for clock in clocks], PhaseClock(), 0.0
        last = sum(seconds for spans in every for _, seconds in spans[-1:])
        for phase, seconds in (*(span for spans in every for span in spans[:-1]), ("check", last), ("", 0.0)):
            joined._marks.append((phase, now))
            now += seconds
        return joined

    def begin(self, phase: str) -> None:
        self._marks.append((phase, time.monotonic()))

    @property
    def spans(self) -> list[tuple[str, float]]:
        """Each phase with its seconds, in order."""
        return [(phase, ended - began) for (phase, began), (_, ended) in itertools.pairwise(self._marks)]

    @property
    def total(self) -> float:
        return sum(seconds for _, seconds in self.spans)

    @property
    def seconds(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for phase, seconds in self.spans:
            totals[phase] = totals.get(phase, 0.0) + seconds
        return totals
