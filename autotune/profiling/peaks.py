"""This device's peak FLOP/s and bandwidth, measured with a large GEMM and a large copy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from autotune.measure.timing import time_calls
from compiler.support.torch_private import fp32_precision

_COPY_BYTES = {"cuda": 256 << 20, "cpu": 64 << 20}  # Well past the caches.
_LARGEST_SIDE = {"cuda": 4096, "cpu": 1024}
_ENOUGH_SECONDS = 0.004  # A GEMM that takes this long has reached the device's pace.


class Peaks(NamedTuple):
    flops: float
    """FLOPs a second, in `dtype`."""
    bandwidth: float
    """Bytes a second, read and written."""
    dtype: str


def peaks_of(device: torch.device, dtype: str, convolves: bool) -> Peaks:
    """Measure the peaks. In float32, convolutions have their own, since they may use TF32 where GEMMs may not."""
    setting = (torch.get_num_threads(), fp32_precision("cuda", "matmul"), fp32_precision("cuda", "conv"))
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        kinds = [_gemm, _convolution] if convolves and device.type == "cuda" and dtype == "float32" else [_gemm]
        flops = max(_flops(kind, device, getattr(torch, dtype), setting) for kind in kinds)
        return Peaks(flops, _bandwidth(device, setting), dtype)


Problem = Callable[[int, Callable[..., torch.Tensor]], tuple[Callable[[], object], int]]


def _gemm(side: int, random: Callable[..., torch.Tensor]) -> tuple[Callable[[], object], int]:
    left, right = random(side, side), random(side, side)
    return lambda: F.linear(left, right), 2 * side**3


def _convolution(side: int, random: Callable[..., torch.Tensor]) -> tuple[Callable[[], object], int]:
    images, filters = (
        random(count, size, size, 256).permute(0, 3, 1, 2) for count, size in ((side // 16, 16), (256, 3))
    )
    return lambda: F.conv2d(images, filters, padding=1), 2 * images.numel() * filters[0].numel()


@functools.cache
def _flops(problem: Problem, device: torch.device, dtype: torch.dtype, setting: object) -> float:
    generator = torch.Generator(device)  # Of our own, so that the user's random numbers stay as they were.

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    side, best = 1024 if device.type == "cuda" else 128, 0.0
    while True:
        call, flops = problem(side, random)
        seconds = _least_seconds(call, device)
        best, side = max(best, flops / seconds), 2 * side
        if seconds > _ENOUGH_SECONDS or side > _LARGEST_SIDE[device.type] or side**2 * dtype.itemsize > _room(device):
            return best


@functools.cache
def _bandwidth(device: torch.device, setting: object) -> float:
    source = torch.ones(min(_COPY_BYTES[device.type], _room(device)) // 4, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _least_seconds(lambda: target.copy_(source), device)


def _room(device: torch.device) -> int:
    """The most bytes that one test tensor may take."""
    if device.type != "cuda":
        return 1 << 30
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max((torch.cuda.mem_get_info(device)[0] + cached) // 8, 1 << 20)


def _least_seconds(call: Callable[[], object], device: torch.device) -> float:
    return min(time_calls({"peak": call}, device, rounds=3, round_seconds=0.005, limit=0.5)["peak"].samples) / 1e3
