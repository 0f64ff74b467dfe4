"""Records a run as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from compiler.runtime.checking import same_draws


class Recording:
    def __init__(self, run: Callable[[], list[Tensor]], device: torch.device, pool: Recording | None = None) -> None:
        """Recordings that never run at the same time may share a pool of memory."""
        self._graph = torch.cuda.CUDAGraph()
        if pool is None:
            torch.cuda.empty_cache()  # A new pool cannot use cached blocks, and none are freed while recording.
        with _on_recording_stream(device):
            self._graph.capture_begin(pool=pool._graph.pool() if pool else None, capture_error_mode="thread_local")
            try:
                self.outputs = run()
            finally:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # A graph with no launch in it is no cause for alarm.
                    self._graph.capture_end()
        self.replay = self._graph.replay


def rehearse(run: Callable[[], object], device: torch.device) -> None:
    """Let the libraries set themselves up on the recording stream. Raises if the run waits for the GPU."""
    with same_draws(device), _on_recording_stream(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(before)


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """For the branches of a run that is being recorded."""
    return torch.cuda.Stream(device)


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_recording_stream(device: torch.device) -> Iterator[None]:
    stream, current = _recording_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)
