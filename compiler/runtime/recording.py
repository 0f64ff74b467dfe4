"""Records a run as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from compiler.runtime.checking import same_draws
from compiler.torch_private import abandon_graph_pool, forget_cublas_workspaces


class Recording:
    def __init__(self, run: Callable[[], list[Tensor]], device: torch.device, pool: Recording | None = None) -> None:
        """Recordings that never run at the same time may share a pool of memory."""
        # So that cuBLAS gets its workspace from this graph's pool. Torch frees the one that it keeps for a stream when
        # Inductor records, or in newer releases when any graph of that stream ends, and two models must not share one.
        forget_cublas_workspaces()
        if pool is None:
            torch.cuda.empty_cache()  # A new pool cannot use cached blocks, and none are freed while recording.
        self._pool: Any = pool._pool if pool else torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        try:
            with _on_recording_stream(device), capturing(graph, device, self._pool):
                self.outputs = run()
        finally:
            forget_cublas_workspaces()
        self.replay = graph.replay


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> Iterator[None]:
    """On the current stream. Unlike `torch.cuda.graph` it empties no cache, and it tidies up after a failure."""
    collects = gc.isenabled()
    gc.disable()  # Collecting another graph now would void this one.
    try:
        with warnings.catch_warnings(action="ignore"):  # A graph with no launch in it is no cause for alarm.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                _end_capture(graph, device, pool)
    finally:
        if collects:
            gc.enable()


def _end_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        abandon_graph_pool(device, pool)
        empty = torch.cuda.CUDAGraph()  # The random generator refuses all draws until some capture has ended.
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
        raise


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
    """One for all graphs, since a pool's blocks belong to a stream."""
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
