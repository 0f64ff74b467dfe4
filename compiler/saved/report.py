"""What a load did, and what runs in a call."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from compiler.redaction import redacted
from compiler.settings import Fallback


@dataclass
class LoadReport:
    model: str
    device: str
    triton_kernels: int
    library_calls: int
    config_match: str
    checked: bool
    """Whether this load checked the kernels. If not, an earlier save or load on this machine did."""
    builds: int
    fallbacks: list[Fallback]
    notes: list[str]
    phase_seconds: dict[str, float] = field(default_factory=dict)
    trials: int = 0
    speedup: None = None

    def to_dict(self) -> dict[str, Any]:
        return redacted(asdict(self))

    def __repr__(self) -> str:
        lines = [
            f"{self.model}, loaded on {self.device} in {sum(self.phase_seconds.values()):.2f} s.",
            f"A call launches {self.triton_kernels} generated kernels and makes {self.library_calls} library calls.",
            f"{self.builds} kernels were built. "
            + ("The answer was checked just now." if self.checked else "The answer was checked here before."),
            *(f"{fallback.op} runs in ATen: {fallback.reason}" for fallback in self.fallbacks),
        ]
        return "\n".join([*lines, *self.notes])
