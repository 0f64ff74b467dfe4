"""Runs generated kernels on CPU tensors, in Triton's interpreter."""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.build import triton_private
from compiler.kernels.source import KernelSource
from compiler.support.stack import with_stack_room

_TORCH_NAMES = {"rint": "round"}


@with_stack_room
def interpret(source: KernelSource, arguments: Sequence[Any]) -> None:
    try:
        triton_private.interpret(source.name, source.text, source.programs, arguments, _math)
    except Exception as error:
        # An index out of range is the user's error, and is raised as eager raises it.
        raise error.__cause__ if isinstance(error.__cause__, IndexError) else error from None


def _math(name: str, *arrays: Any) -> Any:
    tensors = [torch.tensor(array, device="cpu") for array in arrays]
    if name == "bfloat16_bits":
        return tensors[0].bfloat16().view(torch.uint16).numpy()
    if name == "float8_bits":  # A GPU's conversion saturates.
        return tensors[0].clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    if name == "from_float8":
        return tensors[0].view(torch.float8_e4m3fn).float().numpy()
    # In float32, torch's vectorised functions overflow a little before libdevice's do.
    wide = [each.double() if each.is_floating_point() else each for each in tensors]
    return getattr(torch, _TORCH_NAMES.get(name, name))(*wide).to(tensors[0].dtype).numpy()
