"""What the compiler needs to know about a device, as data that can describe an absent one."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from compiler.support.errors import UsageError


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

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability times ten, or 0 for other devices."""
        return int(self.arch[2:]) if self.arch.startswith("sm") else 0

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton's `dot` uses tensor cores. On Turing it does not."""
        return self.capability >= 80 or self.arch.startswith("gfx")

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
