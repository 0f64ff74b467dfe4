"""The private torch API that profiling and comparing use."""

import gc
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

Span = torch._C._profiler._RecordFunctionFast
"""Like `record_function`, at a twentieth of its cost."""

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def hide_from_dynamo(code: CodeType) -> None:
    """Make Dynamo skip this code and all that it calls. It would compile a trace function as part of the model."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))


def allocations(call: Callable[[], object], device: torch.device) -> list[int]:
    """The bytes of each allocation that the call makes, and negated of each release, in order.

    Torch's older profiler sees both allocators, and unlike Kineto prints nothing and slows no later launch.
    """
    profile_memory = True
    config = ProfilerConfig(ProfilerState.CPU, False, profile_memory, False, False, False, _ExperimentalConfig())
    collects = gc.isenabled()
    gc.disable()  # It would free older tensors.
    torch.autograd._enable_profiler_legacy(config)
    try:
        call()
    finally:
        threads: Any = torch.autograd._disable_profiler_legacy()
        if collects:
            gc.enable()
    changes = (event for events in threads for event in events if event.kind() == "memory_alloc")
    return [each.cuda_memory_usage() if device.type == "cuda" else each.cpu_memory_usage() for each in changes]
