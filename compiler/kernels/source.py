"""A generated kernel as text, with all that is needed to build and launch it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch

from compiler.ir.layout import ALIGNMENT
from compiler.lowering.value import TRITON_TYPES


@dataclass(frozen=True)
class Descriptor:
    """A TMA tensor descriptor (sm90 and newer)."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]


@dataclass(frozen=True)
class Parameter:
    name: str
    role: Literal["input", "output", "scratch", "counters", "scalar"]
    """Scratch is uninitialised. Counters are zero at launch, and the kernel resets them."""
    number: int
    """Which input or output it is, or how many elements the others have."""
    dtype: torch.dtype
    alignment: int = ALIGNMENT
    descriptor: Descriptor | None = None

    @property
    def triton_type(self) -> str:
        name = "uint8" if self.dtype == torch.bool else TRITON_TYPES[self.dtype]
        short = name.replace("bfloat", "bf").replace("float", "fp").replace("uint", "u").replace("int", "i")
        if self.role == "scalar":
            return short
        return f"tensordesc<{short}{list(self.descriptor.block)}>" if self.descriptor else f"*{short}"


@dataclass(frozen=True)
class KernelSource:
    name: str
    text: str
    parameters: tuple[Parameter, ...]
    programs: int
    warps: int
    stages: int

    def request(self, arch: str) -> dict[str, Any]:
        """What a build process is sent."""
        return {
            "name": self.name,
            "text": self.text,
            "parameters": [[p.name, p.triton_type, 0 if p.descriptor else p.alignment] for p in self.parameters],
            "warps": self.warps,
            "stages": self.stages,
            "arch": arch,
        }
