"""Peak GPU memory of a call, of compiling and of tuning, beside what each may take."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.subject import Subject
from compiler.support.structure import tensors_in

_MB = 1 << 20
_CALL_SLACK = 128 * _MB
_COMPILE_SLACK = 1536 * _MB
_SAMPLE_SECONDS = 0.05


class MemoryMeter:
    """Counts the bytes that torch's allocator has reserved, which include CUDA graphs' pools."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._peaks: dict[str, int] = {}
        self._call_limits: dict[str, int] = {}
        self._device_watch: _DeviceWatch | None = None
        self.begin()
        outputs = subject.model(*subject.inputs)
        self.end("eager")
        self._copies = sum(tensor.nbytes for tensor in tensors_in((subject.inputs, outputs)))

    def begin(self) -> None:
        self._subject.release_memory()
        torch.cuda.reset_peak_memory_stats()

    def include_workers(self) -> None:
        """From now until `end`, count other processes too. Nobody else may be using the GPU."""
        self._device_watch = self._device_watch or _DeviceWatch()

    def end(self, name: str) -> None:
        torch.cuda.synchronize()
        watch, self._device_watch = self._device_watch, None
        self._peaks[name] = max(torch.cuda.max_memory_reserved(), watch.stop() if watch else 0)

    def measure_call(self, name: str, fast: Callable[..., Any], prepared_bytes: int) -> None:
        self.begin()
        fast(*self._subject.inputs)
        self.end(name)
        self._call_limits[name] = self._peaks["eager"] + prepared_bytes + self._copies + _CALL_SLACK

    def figures(self) -> dict[str, Any]:
        eager = self._peaks["eager"]
        figures: dict[str, Any] = {"eager_mb": eager / _MB}
        for name, peak in self._peaks.items():
            if name != "eager":
                limit = self._call_limits.get(name, 2 * eager + _COMPILE_SLACK)
                figures[name] = {"peak_mb": peak / _MB, "limit_mb": limit / _MB, "within": peak <= limit}
        return figures


class _DeviceWatch:
    """This process's reserved memory plus the whole device's growth, which takes in a worker and its CUDA context."""

    def __init__(self) -> None:
        self._device = torch.cuda.current_device()
        self._most = torch.cuda.device_memory_used(self._device)
        self._others = self._most - torch.cuda.memory_reserved()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()

    def _sample(self) -> None:
        # Through NVML: a CUDA call from this thread could break the capture of a CUDA graph.
        while not self._stopped.wait(_SAMPLE_SECONDS):
            self._most = max(self._most, torch.cuda.device_memory_used(self._device))

    def stop(self) -> int:
        self._stopped.set()
        self._thread.join()
        return self._most - self._others
