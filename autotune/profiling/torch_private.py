"""The private torch names that only the profiler uses."""

from collections.abc import Callable
from types import CodeType

import torch
from torch._C._dynamo import eval_frame

Span = torch._C._profiler._RecordFunctionFast
"""Like `record_function`, at a twentieth of its cost."""

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def hide_from_dynamo(code: CodeType) -> None:
    """Dynamo would try to compile a trace function, and all that it calls, as part of the model."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))
