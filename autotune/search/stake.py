"""How much time tuning a kernel could still save."""

from __future__ import annotations

from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device
from compiler.kernels.anchors.variant import LAUNCH_US

# A little above the fastest GPUs' rates for one processor. On a slower GPU the shares only get more even.
_FLOPS_A_US = 6e6
_BYTES_A_US = 4e4
_UNTIMED = 3.0  # A default's usual distance from the floor.
_DOUBT = 0.03  # The floor is an estimate, so a kernel that seems to be on it keeps a little at stake.


def floor_us(spec: KernelSpec, device: Device) -> float:
    """The roofline, or the cost of a launch."""
    flops = _FLOPS_A_US if "16" in spec.dtype else _FLOPS_A_US / 2
    return max(LAUNCH_US, spec.flops / (flops * device.processors), spec.nbytes / (_BYTES_A_US * device.processors))


def stake_us(floor: float, best: float | None, count: int) -> float:
    time = _UNTIMED * floor if best is None else best
    return count * max(time - floor, _DOUBT * time)
