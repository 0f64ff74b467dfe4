"""The private torch API that profiling and comparing use."""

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


def cpu_allocations(call: Callable[[], object]) -> list[int]:
    """The bytes of each allocation that the call makes, and negated of each release, in order.

    The CPU allocator keeps no statistics. Torch's older profiler sees it, and unlike Kineto prints nothing.
    """
    profile_memory = True
    config = ProfilerConfig(ProfilerState.CPU, False, profile_memory, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        call()
    finally:
        threads: Any = torch.autograd._disable_profiler_legacy()
    return [event.cpu_memory_usage() for events in threads for event in events if event.kind() == "memory_alloc"]
