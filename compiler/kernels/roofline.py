"""The least time that a kernel could take."""

from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device
from compiler.kernels.anchors.variant import LAUNCH_US

# A little above the fastest GPUs' rates for one processor. On a slower GPU the shares only get more even.
_FLOPS_A_US = 6e6
_BYTES_A_US = 4e4


def floor_us(spec: KernelSpec, device: Device) -> float:
    """The roofline, or the cost of a launch."""
    flops = _FLOPS_A_US * (2 if spec.multiplies_codes else 1 if "16" in spec.dtype else 0.5)
    return max(LAUNCH_US, spec.flops / (flops * device.processors), spec.nbytes / (_BYTES_A_US * device.processors))
