"""CUDA graphs, and the memory that those of one model take turns in."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from compiler.runtime.driver_private import DriverGraph
from compiler.runtime.streams import StreamLease
from compiler.support.draws import draws_are_private, private_draws, private_generator
from compiler.support.quiet import without_warnings
from compiler.support.torch_private import abandon_graph_pool, current_stream_id

Run = Callable[[Tensor, torch.cuda.Stream], list[Tensor]]
"""Takes the workspace's block, and a stream for parallel branches."""
LARGE_BLOCK_BYTES = 256 << 20
"""From here on, memory matters more than the time that freeing it takes."""


class Workspace:
    """One block as large as the largest plan needs, and one graph pool for what the libraries allocate.

    A pool alone would not do: it keeps a block for each size that it was asked for in rising order.
    """

    def __init__(self, streams: StreamLease | None = None) -> None:
        self.lock = threading.RLock()
        self.streams = streams or StreamLease()
        self.graphs: weakref.WeakSet[CudaGraph] = weakref.WeakSet()
        """Those that are captured now. They alone hold the memory, which goes with the last of them."""
        self._stream: torch.cuda.Stream | None = None

    def drop_graphs(self, device: torch.device) -> None:
        """Frees the block and the pool. Each graph is captured again at its next replay."""
        if device.type == "cuda" and self.graphs:
            self.follow_last_stream(device)
            torch.cuda.current_stream(device).synchronize()  # The last call may still be running in the block.
        for graph in self.graphs:
            graph._graph, graph.block, graph.outputs = None, None, []
        self.graphs.clear()

    def follow_last_stream(self, device: torch.device) -> None:
        """A call on another stream waits for the one before."""
        if self._stream is None or self._stream.cuda_stream != current_stream_id(device.index):
            if torch.cuda.is_current_stream_capturing():
                return
            last, self._stream = self._stream, torch.cuda.current_stream(device)
            if last is not None:
                self._stream.wait_stream(last)


class CudaGraph:
    """A run on a workspace's block. It is captured again after the block has had to grow."""

    def __init__(
        self,
        run: Run,
        device: torch.device,
        workspace: Workspace,
        nbytes: int = 0,
        warm_up: Run | None = None,
        has_branches: bool = False,
        draws: bool = False,
    ) -> None:
        """`warm_up` runs before each capture, so that the libraries set themselves up for the capturing thread."""
        self._run, self._warm_up, self._has_branches = run, warm_up, has_branches
        self._nbytes, self._device, self.workspace = nbytes, device, workspace
        self._draws, self._is_private = draws, draws and draws_are_private()
        self._graph: Any = None
        self._pool: Any = None
        self.block: Tensor | None = None
        self.outputs: list[Tensor] = []
        """They last until the workspace's next run."""
        self._record()

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def replay(self) -> list[Tensor]:
        if self._graph is None:
            self._record()
        self._graph.replay()
        return self.outputs

    def _record(self) -> None:
        with self.workspace.lock, torch.inference_mode(False), torch.no_grad():
            neighbour = next(iter(self.workspace.graphs), None)
            if neighbour and neighbour.block is not None and len(neighbour.block) >= self._nbytes:
                block, self._pool = neighbour.block, neighbour._pool
            else:
                block, self._pool = self._larger_block(), None
            self._capture(block)
            self.block = block
            self.workspace.graphs.add(self)

    def _capture(self, block: Tensor) -> None:
        device = self._device
        streams = self.workspace.streams.on(device)
        graph: Any = torch.cuda.CUDAGraph() if self._draws or torch.version.hip else DriverGraph(device)
        self.workspace.follow_last_stream(device)
        is_frugal = len(block) >= LARGE_BLOCK_BYTES
        with torch.cuda.device(device), streams.on_main():
            if is_frugal and self._warm_up:
                torch.cuda.empty_cache()  # Another stream's cached blocks are of no use to this one.
            if self._warm_up:
                streams.prepare_cublas(self._has_branches)
                with private_draws():
                    self._warm_up(block, streams.side)
            if self._pool is None or is_frugal:
                torch.cuda.empty_cache()  # A pool cannot use cached blocks, and none are freed while capturing.
            self._pool = self._pool or torch.cuda.graph_pool_handle()
            if self._is_private:
                graph.register_generator_state(private_generator(device))
            with capturing(graph, device, self._pool):
                outputs = self._run(block, streams.side)
        self._graph, self.outputs = graph, outputs

    def _larger_block(self) -> Tensor:
        self.workspace.drop_graphs(self._device)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # Within a larger cached block it would keep all of that.
        return torch.empty(self._nbytes, dtype=torch.uint8, device=self._device)


def is_capturing() -> bool:
    """Whether this thread is within a capture, where nothing can be compiled or checked."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> Iterator[None]:
    """On the current stream. Unlike `torch.cuda.graph` it empties no cache, and it tidies up after a failure."""
    collects = gc.isenabled()
    gc.disable()  # Collecting another graph now would void this one.
    try:
        with without_warnings():  # A graph with no launch in it is no cause for alarm.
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
        if isinstance(graph, DriverGraph):
            raise
        abandon_graph_pool(device, pool)
        empty = torch.cuda.CUDAGraph()  # A generator refuses all draws until some capture that knows it has ended.
        empty.register_generator_state(private_generator(device))
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
        raise
