"""How long the steps take that a search cannot stop halfway, as the first compilation showed."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from compiler.kernels.candidate import Choices

if TYPE_CHECKING:
    from autotune.search.budget import Budget
    from compiler.engine.program import Program
    from compiler.support.phase_clock import PhaseClock

_REFERENCE = 12  # A check's runs of the model, one of them in higher precision, counted in eager calls.


@dataclass(frozen=True)
class Costs:
    """Seconds for one call, for assembling another plan from built kernels, and for checking the whole model."""

    call: float
    assemble: float
    check: float


def costs_of(clock: PhaseClock, call_seconds: float, eager_seconds: float) -> Costs:
    spans = clock.spans
    # The last phase compares the whole model's outputs. The checks before it are the plans' own.
    check = (spans.pop()[1] if spans else 0.0) + _REFERENCE * eager_seconds
    return Costs(call_seconds, sum(seconds for phase, seconds in spans if phase in ("plan", "check")), check)


def refined(costs: Costs, programs: Sequence[Program], budget: Budget, eager_seconds: float) -> Costs:
    """`costs` with assembly timed again, if it would crowd the search. The first time also loaded libraries."""
    if not budget.seconds_left / 20 < costs.assemble < 4 * budget.seconds_left:
        return costs
    began = time.monotonic()
    try:
        for program in dict.fromkeys(programs):
            program.assemble(Choices.of(program.executable.disabled, program.executable.picks))
    except torch.OutOfMemoryError:
        return costs
    # New picks are also loaded, and checked one by one.
    return replace(costs, assemble=min(costs.assemble, 3 * (time.monotonic() - began) + _REFERENCE * eager_seconds))
