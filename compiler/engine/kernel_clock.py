"""Times single kernels in this process, as they would run in a model: back to back in a CUDA graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from compiler.engine.bench import operand_sets
from compiler.fusion.spec import KernelSpec
from compiler.ir.layout import allocate
from compiler.runtime.cuda_graph import CudaGraph, Workspace
from compiler.runtime.launch import Kernel
from compiler.runtime.streams import StreamLease

_LAUNCHES = 8
_LONG_US = 300.0  # A kernel that takes this long is timed well enough without a graph.
_SAMPLES = 3


class KernelClock:
    def __init__(self, device: torch.device, streams: StreamLease) -> None:
        self._device, self._workspace = device, Workspace(streams)
        self._last: CudaGraph | None = None
        """Kept so that the next shares its memory pool."""

    def release(self) -> None:
        """Frees the pool, which holds the largest workspace that a library has asked for."""
        self._last = None

    def for_operands(self, spec: KernelSpec, operands: Sequence[Tensor]) -> Callable[[Kernel], float]:
        """A function from a kernel to its microseconds."""
        sets = operand_sets(spec, operands, self._device)
        outputs = [allocate(tensor, self._device) for tensor in spec.outputs]

        def time_of(kernel: Kernel) -> float:
            def launch(count: int) -> list[Tensor]:
                for each in itertools.islice(itertools.cycle(sets), count):
                    kernel(each, None if kernel.allocates else outputs)
                return []

            launch(1)  # Loads the binary, or has the library choose its algorithm.
            if _elapsed_us(lambda: launch(1)) > _LONG_US and (long_us := _queued_us(launch)) > _LONG_US:
                return long_us
            count = max(_LAUNCHES, len(sets))
            warm_up = (lambda block, side: launch(1)) if kernel.library_calls else None
            self._last = graph = CudaGraph(lambda block, side: launch(count), self._device, self._workspace, 0, warm_up)
            graph.replay()  # The first replay uploads the graph.
            return min(_elapsed_us(graph.replay) for _ in range(_SAMPLES)) / count

        return time_of


def _queued_us(launch: Callable[[int], object]) -> float:
    """Behind another launch, which hides the time that the host takes."""
    launch(1)
    return _elapsed_us(lambda: launch(2)) / 2


def _elapsed_us(call: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)
