"""The most memory that a backend needs during a call, beyond the model's weights and inputs."""

from __future__ import annotations

import itertools

import torch

from autotune.measure.timing import Call
from autotune.profiler_private import cpu_allocations, is_profiling
from compiler.support.memory import recover_memory

GPU_METHOD = (
    "Peak memory is what torch's allocator holds during a call beyond the weights and inputs, "
    "CUDA graph pools included."
)
CPU_METHOD = "Peak memory is the most that one call allocates through torch, beyond what is kept between calls."


class MemoryMeter:
    """Measures a call's peak memory. Create it before the backend compiles, to leave out what earlier ones hold."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        recover_memory(device)
        self._before = torch.cuda.memory_allocated(device) + _idle_in_pools(device) if device.type == "cuda" else 0

    def peak_bytes(self, call: Call) -> int | None:
        device = self._device
        if device.type != "cuda":
            return _peak_on_cpu(call)
        recover_memory(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        torch.cuda.synchronize(device)
        return max(0, torch.cuda.max_memory_allocated(device) + _idle_in_pools(device) - self._before)


def _idle_in_pools(device: torch.device) -> int:
    """Unallocated bytes in CUDA graph pools. Torch counts them as free, though nothing else may use them."""
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device.index and any(segment["segment_pool_id"])
    )


def _peak_on_cpu(call: Call) -> int | None:
    if is_profiling():  # Ours would end the user's.
        return None
    return max(itertools.accumulate(cpu_allocations(call), initial=0))
