"""What the user asked of one compilation, and what they are told about it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from compiler.build import has_triton
from compiler.ir.device import target_device
from compiler.ir.options import check_option_names
from compiler.kernels.candidate import Chooser, choose_defaults
from compiler.narrow.formats import Precision
from compiler.support import cache
from compiler.support.errors import UsageError

if TYPE_CHECKING:
    import torch

    from compiler.runtime.cuda_graph import Workspace

_LONGEST_RACE_S = 15.0


class RaceAllowance:
    """The time that races may add to a compilation that begins now: 30% of its other work, from 3 s to 15 s."""

    def __init__(self) -> None:
        self._began, self._spent = time.monotonic(), 0.0

    @contextlib.contextmanager
    def spending(self) -> Iterator[float]:
        """Gives the seconds that are left, less a margin for work that cannot be stopped halfway."""
        now = time.monotonic()
        allowed = min(max(3.0, 0.3 * (now - self._began - self._spent)), _LONGEST_RACE_S)
        try:
            yield max(0.85 * allowed - self._spent, 0.0)
        finally:
            self._spent += time.monotonic() - now


@dataclass(frozen=True)
class Settings:
    freeze: bool = False
    strict: bool = False
    executor: str = "auto"
    target: str | None = None
    disable: frozenset[str] = frozenset()
    compile_after: int = 2
    max_plans: int = 16
    precision: Precision | None = None
    chooser: Chooser = choose_defaults
    on_phase: Callable[[str], None] = lambda phase: None
    """Told `eager`, `capture`, `narrow`, `plan`, `build`, `check` or `race` as each begins."""
    owns_cache: bool = False
    """Set for `generate()`'s steps: a key that a mask hides is an unused slot, which attention need not read."""
    is_step: bool = False
    """Set for a graph whose backward pass follows at once, and may be followed by the update."""
    workspaces: dict[torch.device, Workspace] = field(default_factory=dict, compare=False, repr=False)
    """What all programs of the model share."""
    allowance: RaceAllowance = field(default_factory=RaceAllowance, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.executor not in ("auto", "interpreter"):
            raise UsageError(f"Unknown executor {self.executor!r}. Use 'auto' or 'interpreter'.")
        if type(self.compile_after) is not int or self.compile_after < 0:
            raise UsageError(f"compile_after is {self.compile_after!r}. Give a whole number, 0 or more.")
        if type(self.max_plans) is not int or self.max_plans < 1:
            raise UsageError(f"max_plans is {self.max_plans!r}. Give a whole number, 1 or more.")
        if self.target is not None:
            target = target_device(self.target)
            if self.precision:
                self.precision.require(target)
        if (self.executor == "interpreter" or self.target) and not has_triton():
            raise UsageError("The interpreter and target= need Triton, which is not installed. Leave them out.")
        check_option_names(self.disable)
        cache.limit_bytes()  # A bad value is reported here, since builds go on without the cache.


@dataclass(frozen=True)
class PlanSummary:
    """One kind of call that the model is compiled for, and that call's launches."""

    inputs: str
    triton_kernels: int
    library_calls: int


@dataclass(frozen=True)
class Fallback:
    """A part of the model that does not run in generated kernels, and why."""

    kind: Literal["unsupported", "failed", "graph_break"]
    op: str
    where: str
    reason: str
