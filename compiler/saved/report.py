"""What a load did, and what runs in a call."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from compiler.engine.settings import Fallback
from compiler.support.event import Event
from compiler.support.redaction import redacted


@dataclass
class LoadReport:
    model: str
    device: str
    triton_kernels: int
    library_calls: int
    config_match: str
    checked: bool
    """Whether this load checks the kernels, and then the first call. If not, this machine has done so before."""
    builds: int
    fallbacks: list[Fallback]
    notes: list[str]
    phase_seconds: dict[str, float] = field(default_factory=dict)
    trials: int = 0
    speedup: None = None
    calls: dict[str, int] = field(default_factory=lambda: {"compiled": 0, "eager": 0})
    events: list[Event] = field(default_factory=list)
    """For a model with a range of sizes: the latest plans that calls had to wait for."""

    def to_dict(self) -> dict[str, Any]:
        return redacted(asdict(self))

    def __repr__(self) -> str:
        lines = [
            f"{self.model}, loaded on {self.device} in {sum(self.phase_seconds.values()):.2f} s.",
            f"A call launches {self.triton_kernels} generated kernels and makes {self.library_calls} library calls.",
            f"{self.builds} kernels were built. "
            + ("Its first answer is checked." if self.checked else "The answer was checked here before."),
            *(f"{fallback.op} runs in ATen: {fallback.reason}" for fallback in self.fallbacks),
            *(f"A call waited {event.seconds:.2f} s for the plan for {event.inputs}." for event in self.events),
        ]
        return "\n".join([*lines, *self.notes])
