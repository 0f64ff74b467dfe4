"""What we ask of the GPU's driver directly, because torch's way to it would be felt by the rest of the process."""

from __future__ import annotations

import ctypes
import functools
import weakref
from typing import Any

import torch
from torch.cuda._utils import _check_cuda, _get_gpu_runtime_library

from compiler.support.torch_private import current_stream_id

_NON_BLOCKING = _THREAD_LOCAL = 1
_RELAXED = 2
_driver = functools.cache(_get_gpu_runtime_library)


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """One that is not from torch's pool. It lasts as long as the process."""
    create = getattr(_driver(), "hipStreamCreateWithFlags" if torch.version.hip else "cuStreamCreate")
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # Gives this thread the device's context.
        _check_cuda(create(ctypes.byref(handle), _NON_BLOCKING))
    return torch.cuda.ExternalStream(handle.value or 0, device)


class DriverGraph:
    """As `torch.cuda.CUDAGraph`, for work that draws no random numbers.

    While torch 2.11 captures a graph, a draw from its generator is an error in every other thread.
    """

    def __init__(self, device: torch.device) -> None:
        self._index, self._executable = device.index, ctypes.c_void_p()
        self._launch = _driver().cuGraphLaunch

    def capture_begin(self, pool: Any, capture_error_mode: str) -> None:
        self._pool, self._stream = pool, ctypes.c_void_p(current_stream_id(self._index))
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, pool)
        weakref.finalize(self, _destroy, self._executable, self._index, pool).atexit = False
        _check_cuda(_driver().cuStreamBeginCapture_v2(self._stream, _THREAD_LOCAL))

    def capture_end(self) -> None:
        graph = ctypes.c_void_p()
        status = _driver().cuStreamEndCapture(self._stream, ctypes.byref(graph))
        torch._C._cuda_endAllocateToPool(self._index, self._pool)
        _check_cuda(status)
        status = _driver().cuGraphInstantiateWithFlags(ctypes.byref(self._executable), graph, ctypes.c_ulonglong(0))
        _driver().cuGraphDestroy(graph)
        _check_cuda(status)

    def replay(self) -> None:
        stream = ctypes.c_void_p(current_stream_id(self._index))
        if self._launch(self._executable, stream):
            torch.cuda.current_stream(self._index).query()  # This thread may have had no context yet.
            _check_cuda(self._launch(self._executable, stream))


def _destroy(executable: ctypes.c_void_p, index: int, pool: Any) -> None:
    if executable:
        _driver().cuGraphExecDestroy(executable)
    torch._C._cuda_releasePool(index, pool)


def ignore_other_captures() -> None:
    """From now on, this thread's allocations and waits do not void a CUDA graph that another thread is capturing."""
    if not torch.version.hip:
        _check_cuda(_driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED))))
