"""Runs code under torch's profiler and our tracer."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from autotune.profiler_private import is_profiling
from autotune.profiling.perfetto import packed_trace
from autotune.profiling.places import Line, ModulePaths
from autotune.profiling.source_text import SourceText
from autotune.profiling.trace import Event, TracedCall, read_call
from autotune.profiling.tracer import Tracer
from compiler.runtime.watching import watching_steps
from compiler.support.errors import UsageError

_LOG_LEVEL = "KINETO_LOG_LEVEL"

_gpu_profiled = threading.Event()
has_profiled_gpu = _gpu_profiled.is_set


@dataclass(frozen=True)
class Recording:
    call: TracedCall
    packed_trace: bytes
    is_cut_short: bool
    """Whether so many lines ran that the later ones were not told apart."""


@dataclass(frozen=True)
class Recorder:
    gpu: torch.device | None
    paths: ModulePaths = field(default_factory=lambda: ModulePaths(None, (), {}))
    outer: tuple[Line, ...] = ()
    text: SourceText = field(default_factory=SourceText)

    def record(
        self, run: Callable[[], object], stepwise: bool, calls: int = 1, rewind: Callable[[], None] = lambda: None
    ) -> Recording:
        """The best of `calls` runs. With `stepwise`, a compiled plan launches its steps one by one, each marked."""
        tracer = Tracer(self.outer)
        with _profiling(self.gpu is not None) as events:
            for _ in range(calls):
                self._synchronize()
                with watching_steps(tracer.step) if stepwise else contextlib.nullcontext(), tracer.call():
                    run()
                    self._synchronize()
                rewind()
        markers = tracer.markers(self.paths)
        call = read_call(events, markers)
        self.text.check(tracer.codes.values())
        return Recording(call, packed_trace(events, markers, call, self.text), tracer.is_full)

    def _synchronize(self) -> None:
        if self.gpu is not None:
            torch.cuda.synchronize(self.gpu)


def check_not_profiling() -> None:
    if is_profiling():
        raise UsageError("Another profiler is running, and torch allows one at a time. Profile outside it.")


@contextlib.contextmanager
def _profiling(on_gpu: bool) -> Iterator[list[Event]]:
    """Run torch's profiler. Yields a list that is filled with the trace's events on exit."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    profiler = torch.profiler.profile(activities=activities, record_shapes=True, profile_memory=True)
    events: list[Event] = []
    if on_gpu:
        _gpu_profiled.set()
    earlier = [torch.empty(1, device="cpu")]
    with _quietly():
        profiler.start()
    try:
        _use_up_warning(earlier)
        yield events
    finally:
        with _quietly():
            profiler.stop()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events += json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)["traceEvents"]


def _use_up_warning(earlier: list[torch.Tensor]) -> None:
    """Trigger unseen the CPU allocator's C++ warning, given once in 1,000 frees of tensors older than the trace."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            earlier.clear()
        finally:
            os.dup2(stderr.fileno(), 2)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence warnings, and Kineto's log of each start and stop. It reads the variable when it first starts."""
    given = _LOG_LEVEL in os.environ
    os.environ.setdefault(_LOG_LEVEL, "6")
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if not given:
            del os.environ[_LOG_LEVEL]
