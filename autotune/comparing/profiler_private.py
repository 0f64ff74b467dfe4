"""The CPU allocator keeps no statistics. Torch's older profiler sees it, and unlike Kineto prints nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def cpu_allocations(call: Callable[[], object]) -> list[int]:
    """The bytes of each allocation that the call makes, and negated of each release, in order."""
    profile_memory = True
    config = ProfilerConfig(ProfilerState.CPU, False, profile_memory, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        call()
    finally:
        threads: Any = torch.autograd._disable_profiler_legacy()
    return [event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc"]
