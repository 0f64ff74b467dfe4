"""How long a search may go on, in seconds and in trials."""

from __future__ import annotations

import math
import numbers
import re
import time
from dataclasses import dataclass

from compiler.support.errors import UsageError

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_SECONDS_A_TRIAL = 0.1  # Puts a limit on trials and a limit on time on one scale.


def parse_seconds(budget: object) -> float:
    """A budget given as a number of seconds, or as text such as `90s` or `2m`."""
    seconds = math.nan
    if isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        seconds = float(budget)
    elif isinstance(budget, str) and (match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(s|m|min|h|)", budget.strip())):
        seconds = float(match[1]) * _UNITS[match[2]]
    if not 0 <= seconds < math.inf:
        raise UsageError(f"The budget is {budget!r}. Give a time such as 60, '90s' or '2m'.")
    return seconds


@dataclass(frozen=True)
class Limits:
    seconds: float = math.inf
    trials: float = math.inf

    @staticmethod
    def of(budget: object, trials: object) -> Limits:
        if trials is None:
            return Limits(parse_seconds(budget))
        if not isinstance(trials, numbers.Integral) or isinstance(trials, bool) or int(trials) < 0:
            raise UsageError(f"trials is {trials!r}. Give a whole number, 0 or more, or leave it out.")
        return Limits(math.inf if budget is None else parse_seconds(budget), int(trials))

    @property
    def effort(self) -> float:
        """The tighter limit, in seconds. A config records it beside each search that finished."""
        return min(self.seconds, self.trials * _SECONDS_A_TRIAL)

    def outdo(self, effort: float) -> bool:
        """Whether these limits are so much wider than a finished search's that it should go on."""
        return self.effort > 2 * effort


class Budget:
    """What is left of some limits. A part's trials count in the whole."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.trials = 0
        self._began = time.monotonic()
        self._whole: Budget | None = None

    def part(self, seconds: float, trials: float) -> Budget:
        part = Budget(Limits(min(seconds, self.seconds_left), min(trials, self.trials_left)))
        part._whole = self
        return part

    def count_trial(self) -> None:
        self.trials += 1
        if self._whole:
            self._whole.count_trial()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def seconds_left(self) -> float:
        return max(self.limits.seconds - self.elapsed, 0.0)

    @property
    def trials_left(self) -> float:
        return self.limits.trials - self.trials

    @property
    def spent(self) -> bool:
        return self.seconds_left <= 0 or self.trials_left < 1

    @property
    def fraction(self) -> float:
        return 1.0 if self.spent else max(self.elapsed / self.limits.seconds, self.trials / self.limits.trials)
