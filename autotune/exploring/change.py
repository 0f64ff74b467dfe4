"""What a user asks the explorer to try, and what came of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.measure import timing
from autotune.search.model_study import Point
from compiler.kernels.candidate import Candidate


@dataclass(frozen=True)
class Change:
    fusions: Mapping[str, bool] = field(default_factory=dict)
    """Those to turn on or off."""
    picks: Mapping[str, Candidate] = field(default_factory=dict)
    """By kernel signature."""

    def applied_to(self, point: Point, options: frozenset[str]) -> Point:
        """`point` with the parts of this change that concern its graph."""
        flipped = {
            name for name, is_on in self.fusions.items() if name in options and is_on == (name in point.disabled)
        }
        picks = {signature: self.picks.get(signature, pick) for signature, pick in point.picks.items()}
        return Point(point.disabled ^ flipped, picks)

    def __str__(self) -> str:
        switches = (f"{name} {'on' if is_on else 'off'}" for name, is_on in self.fusions.items())
        return ", ".join([*switches, *map(str, self.picks.values())]) or "no change"


@dataclass(frozen=True)
class Attempt:
    """A change timed against the plan that was in use. The times leave out a call's own checks and copies."""

    change: Change
    launches: tuple[int, int]
    before: timing.Timing | None = None
    after: timing.Timing | None = None

    @property
    def verdict(self) -> str:
        if self.before is None or self.after is None:
            return "right, and not timed"
        if gain := timing.gain(self.before, self.after):
            return f"{gain:.2f}x faster"
        loss = timing.gain(self.after, self.before)
        return f"{loss:.2f}x slower" if loss else "within the noise"
