"""Checks and times one kernel at a time on a GPU. It runs in a child process, which a bad kernel may crash."""

from __future__ import annotations

import importlib
import statistics
from collections.abc import Callable
from typing import Any

import torch

from compiler.engine.bench import Bench
from compiler.fusion.spec import KernelSpec
from compiler.kernels.candidate import Candidate
from compiler.runtime.cuda_graph import capturing
from compiler.support.errors import KernelError
from compiler.support.memory import recover_memory
from compiler.verify.reference import Upcasting

_MB = 1 << 20
_CACHE_BYTES = 320 * _MB  # With this process's CUDA context and a check's copies, under 1.5 GB.
_SPARE_BYTES = 128 * _MB
_HEADROOM = 128 * _MB
_COPIES = 4  # A bench holds the operands, eager's answer and a reference of twice the width.

_EXCLUSIVE = (
    "the GPU admits only one process, and the search needs a second. The defaults have still raced their rivals. "
    "To tune, set the GPU's compute mode to DEFAULT"
)
_MOST_LAUNCHES = 20
_GRAPH_US = 1000.0
_SAMPLE_US = 500.0
_TRIAL_US = 10_000.0


class KernelTimer:
    def __init__(self) -> None:
        self._benches: dict[str, tuple[Bench, int]] = {}  # With their bytes, the one in use last.
        self._stream: torch.cuda.Stream | None = None
        # What a first trial would import takes seconds. Do it now, while the model is still being captured.
        importlib.import_module("compiler.build.triton_private")
        with Upcasting(torch.float64):
            torch.ones(1).neg()

    def prepare(self, spec: dict[str, Any], device: str) -> None:
        self._take_gpu(device)
        kernel = KernelSpec.from_json(spec)
        entry = self._benches.pop(kernel.signature, None) or self._new_bench(kernel)
        self._benches[kernel.signature] = entry

    def time_us(self, candidate: Candidate) -> float:
        bench, _ = next(reversed(self._benches.values()))
        with torch.no_grad():
            time_us = time_launch(bench.load(candidate), bench.period)
            bench.check_again()
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _SPARE_BYTES:
            torch.cuda.empty_cache()  # The pools of finished graphs stay reserved until then.
        return time_us

    def recover(self) -> bool:
        # A wrong kernel may have written to any bench's operands or reference.
        self._benches.clear()
        try:
            if self._stream is None:
                return True
            if torch.cuda.is_current_stream_capturing():
                return False
            torch.cuda.synchronize()
            recover_memory(torch.device("cuda"))
            torch.rand(1, device="cuda").item()  # A failed capture can leave the generator unusable.
        except RuntimeError:  # An illegal access ends a CUDA context for good.
            return False
        return True

    def _take_gpu(self, device: str) -> torch.device:
        if self._stream is None:
            try:
                torch.cuda.set_device(torch.device(device).index or 0)
                self._stream = torch.cuda.Stream()  # The default stream cannot be captured.
            except RuntimeError as error:
                raise KernelError(_EXCLUSIVE) if "busy or unavailable" in str(error) else error from None
            torch.cuda.set_stream(self._stream)
        return self._stream.device

    def _new_bench(self, spec: KernelSpec) -> tuple[Bench, int]:
        needed = _COPIES * spec.nbytes
        while self._benches and sum(size for _, size in self._benches.values()) + needed > _CACHE_BYTES:
            del self._benches[next(iter(self._benches))]
        if needed > _CACHE_BYTES or _free_bytes() < needed + _HEADROOM:
            self._benches.clear()
            recover_memory(torch.device("cuda"))
        if (free := _free_bytes()) < needed + _HEADROOM:
            raise KernelError(f"GPU memory is short ({free // _MB} MB is free)")
        before = torch.cuda.memory_allocated()
        with torch.no_grad():
            bench = Bench(spec, torch.device("cuda", torch.cuda.current_device()))
        return bench, max(torch.cuda.memory_allocated() - before, 0)


def time_launch(launch: Callable[[], None], period: int = 1) -> float:
    """Microseconds for one launch among several in a CUDA graph, on the current stream.

    The graph holds at least `period` launches.
    """
    launches = max(period, _clamp(_GRAPH_US / _elapsed_us(launch, 1), 1, _MOST_LAUNCHES))
    graph = torch.cuda.CUDAGraph()
    with capturing(graph, torch.device("cuda", torch.cuda.current_device()), torch.cuda.graph_pool_handle()):
        for _ in range(launches):
            launch()
    graph.replay()  # The first replay uploads the graph.
    once = _elapsed_us(graph.replay, 1)
    replays = _clamp(_SAMPLE_US / once, 1, 10)
    samples = [_elapsed_us(graph.replay, replays) for _ in range(_clamp(_TRIAL_US / (once * replays), 2, 7))]
    # Builds load every core, and a late launch only ever adds time.
    return statistics.median(sorted(samples)[:3]) / (replays * launches)


def _elapsed_us(call: Callable[[], None], count: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return max(1e3 * start.elapsed_time(end), 0.1)


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def _clamp(value: float, least: int, most: int) -> int:
    return min(max(round(value), least), most)
