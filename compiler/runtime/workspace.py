"""The memory that all plans of one model take turns in. A call copies its results out before the next begins."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from compiler.runtime.recording import Recording, rehearse
from compiler.torch_private import current_stream_id


class Workspace:
    """One block as large as the largest plan needs, and one graph pool for what the libraries allocate.

    A pool alone would not do: it keeps a block for each size that it was asked for in rising order.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        """Those that are recorded now. They alone hold the memory, which goes with the last of them."""
        self._stream: torch.cuda.Stream | None = None

    def follow_last_stream(self, device: torch.device) -> None:
        """A call on another stream waits for the one before."""
        if self._stream is None or self._stream.cuda_stream != current_stream_id(device.index):
            last, self._stream = self._stream, torch.cuda.current_stream(device)
            if last is not None and not torch.cuda.is_current_stream_capturing():
                self._stream.wait_stream(last)


class Tenant:
    """A run on a workspace's block, as a CUDA graph. It is recorded again after the block has had to grow."""

    def __init__(
        self,
        run: Callable[[Tensor], list[Tensor]],
        nbytes: int,
        device: torch.device,
        workspace: Workspace,
        uses_libraries: bool = False,
    ) -> None:
        self._run, self._nbytes, self._device, self._workspace = run, nbytes, device, workspace
        self._uses_libraries = uses_libraries
        self._recording: Recording | None = None
        self.block: Tensor | None = None
        self._record()

    def replay(self) -> list[Tensor]:
        """The results, which last until the workspace's next run."""
        recording = self._recording or self._record()
        recording.replay()
        return recording.outputs

    def _record(self) -> Recording:
        device, run = self._device, self._run
        with self._workspace.lock, torch.inference_mode(False), torch.no_grad():
            neighbour = next(iter(self._workspace.tenants), None)
            if neighbour and neighbour.block is not None and len(neighbour.block) >= self._nbytes:
                block, pool = neighbour.block, neighbour._recording
            else:
                block, pool = self._larger_block(), None
            if self._uses_libraries:  # Each time, since they set themselves up for each thread.
                self._workspace.follow_last_stream(device)
                rehearse(lambda: run(block), device)
            recording = self._recording = Recording(lambda: run(block), device, pool)
            self.block = block
            self._workspace.tenants.add(self)
        return recording

    def _larger_block(self) -> Tensor:
        on_gpu = self._device.type == "cuda"
        if on_gpu and self._workspace.tenants:
            torch.cuda.synchronize(self._device)  # Some stream may still be running in the old one.
        for tenant in self._workspace.tenants:
            tenant._recording = tenant.block = None
        self._workspace.tenants.clear()
        if on_gpu:
            torch.cuda.empty_cache()  # Within a larger cached block it would keep all of that.
        return torch.empty(self._nbytes, dtype=torch.uint8, device=self._device)
