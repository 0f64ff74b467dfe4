"""The streams that one model's CUDA graphs are captured on, each with a cuBLAS workspace of its own."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator

import torch

from compiler.runtime.driver_private import new_stream


class CaptureStreams:
    """Torch lends its few streams to everyone, and keeps a cuBLAS workspace for each. These are lent to no one else."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.main, self.side = new_stream(device), new_stream(device)
        self._workspaces = torch.cuda.MemPool()

    def prepare_cublas(self, with_side: bool) -> None:
        """Inductor has torch free the workspaces. In a pool of ours that memory stays reserved for our graphs."""
        for stream in (self.main, self.side)[: 1 + with_side]:
            with torch.cuda.stream(stream):
                matrix = torch.empty(16, 16, dtype=torch.half, device=self.device)
                bias, result = matrix[0].clone(), torch.empty_like(matrix)
                with torch.cuda.use_mem_pool(self._workspaces, self.device):
                    torch.mm(matrix, matrix, out=result)
                    torch.addmm(bias, matrix, matrix, out=result)  # cuBLASLt has another.

    @contextlib.contextmanager
    def on_main(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.device)
        self.main.wait_stream(current)
        try:
            with torch.cuda.stream(self.main):
                yield
        finally:
            current.wait_stream(self.main)


_idle: defaultdict[torch.device, list[CaptureStreams]] = defaultdict(list)


class StreamLease:
    """Torch never forgets a stream's workspace, so a model's streams pass to the next model when it is gone."""

    def __init__(self) -> None:
        self._streams: CaptureStreams | None = None

    def on(self, device: torch.device) -> CaptureStreams:
        if self._streams is None:
            try:
                self._streams = _idle[device].pop()
            except IndexError:
                self._streams = CaptureStreams(device)
            weakref.finalize(self, _idle[device].append, self._streams)
        return self._streams
