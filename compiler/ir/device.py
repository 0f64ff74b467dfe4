"""What the compiler needs to know about a device, as data that can describe an absent one."""

from __future__ import annotations

import functools
import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch

from compiler.support.errors import UsageError


class Speed(NamedTuple):
    """One SM's throughput as a share of an H100's. These are rough figures from data sheets, for cost models."""

    tensor_cores: float
    float32: float
    memory: float
    """Its share of the memory's bandwidth."""
    cache: float
    """Its loads from the L2 cache."""


# Each row serves the architectures up to the next. Above sm90, workstation chips have numbers of their own.
_SPEEDS = {
    0: Speed(0.16, 0.35, 0.3, 0.35),
    80: Speed(0.45, 0.36, 0.65, 0.6),
    86: Speed(0.2, 0.7, 0.38, 0.4),
    89: Speed(0.25, 0.85, 0.26, 0.5),
    90: Speed(1.0, 1.0, 1.0, 1.0),
    100: Speed(2.0, 1.0, 2.1, 1.3),
    120: Speed(0.27, 1.0, 0.42, 0.55),
}
_AMD_SPEED = Speed(0.45, 0.7, 0.7, 0.6)


@dataclass(frozen=True)
class Device:
    name: str
    arch: str
    """`sm90`, `gfx942` or `cpu`."""
    processors: int
    shared_bytes: int
    """The most shared memory that one program may use."""

    @property
    def is_gpu(self) -> bool:
        return self.arch != "cpu"

    @functools.cached_property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten, or 0 for other devices."""
        return int(self.arch[2:]) if self.arch.startswith("sm") else 0

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton's `dot` uses tensor cores. On Turing it does not."""
        return self.capability >= 80 or self.arch.startswith("gfx")

    @functools.cached_property
    def speed(self) -> Speed:
        if self.arch.startswith("gfx"):
            return _AMD_SPEED
        return _SPEEDS[max(first for first in _SPEEDS if first <= self.capability)]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: dict[str, Any]) -> Device:
        return Device(**data)


TARGETS = {
    device.arch: device
    for device in (
        Device("Turing", "sm75", 40, 65_536),
        Device("Ampere", "sm80", 108, 166_912),
        Device("Ampere", "sm86", 84, 101_376),
        Device("Ada", "sm89", 128, 101_376),
        Device("Hopper", "sm90", 132, 232_448),
        Device("Blackwell", "sm100", 148, 232_448),
        Device("Blackwell", "sm120", 170, 101_376),
        Device("CDNA 3", "gfx942", 304, 65_536),
    )
}


def target_device(arch: str) -> Device:
    if not isinstance(arch, str) or arch not in TARGETS:
        raise UsageError(f"Unknown target {arch!r}. Use one of: {', '.join(TARGETS)}.")
    return TARGETS[arch]


def describe(device: torch.device) -> Device:
    if device.type != "cuda":
        name = f"CPU {platform.machine()}" if device.type == "cpu" else device.type
        return Device(name, "cpu", torch.get_num_threads(), 0)
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}"
    shared = getattr(gpu, "shared_memory_per_block_optin", 0) or 65_536
    return Device(gpu.name, arch, gpu.multi_processor_count, shared)


def main_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    devices = [tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")]
    return min(devices, key=lambda device: device.type != "cuda", default=torch.device("cpu"))
