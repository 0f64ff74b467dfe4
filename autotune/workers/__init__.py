"""Workers check and time unverified kernels: a spec and knobs go in, and a time or a reason comes out."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from compiler.kernels.candidate import Candidate

if TYPE_CHECKING:
    from compiler.fusion.spec import KernelSpec


@dataclass(frozen=True)
class Outcome:
    time_us: float | None = None
    reason: str | None = None
    untestable: bool = False
    """The reason is no fault of the candidate's: none of this kernel's can be timed here and now."""
    build_seconds: float = 0.0
    """What the worker spent on building it, if that was its job."""


class Worker(Protocol):
    def submit(self, spec: KernelSpec, candidate: Candidate) -> Future[Outcome]:
        """Check the candidate and time it alone on the device. Every fault is an outcome, not an exception."""

    def close(self) -> None:
        """Stop at once, and leave no process behind."""
