"""Scales the times in a trace, which the profiler inflated, to those of an unprofiled call."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field, replace

from autotune.profiling.places import Line, Place
from autotune.profiling.trace import Kernel, Stretch, TracedCall
from autotune.profiling.work import Work

_EVENT_US = 3.0  # The most that recording one event is taken to cost. Any more of the difference is noise.
_LEAST_KEPT = 0.2  # Of a stretch's time, after that cost is taken off.
_VIEW_US = 50.0  # An op that moves nothing and ends this soon is a view, which launches nothing.
_IN_GRAPH = "graph"
_DISPATCH_US = 100.0  # More than Python spends on a line that only leads to the next op.
_COMPILED_CALL_US = 1000.0  # More than a compiled call's checks take.


@dataclass(frozen=True)
class Part:
    """One launch of a kernel, or with no launch a stretch of Python. On a CPU, ops stand for kernels."""

    place: Place
    op: str = ""
    kernel: str = ""
    launches: int = 0
    busy_us: float = 0.0
    waiting_us: float = 0.0
    """Time in which no kernel ran."""
    allocated: int = 0
    work: Work = field(default_factory=Work)
    is_outside_torch: bool = False
    """Whether it is work or a wait of its own, such as NumPy's, and no overhead of torch's ops."""

    @property
    def us(self) -> float:
        return self.busy_us + self.waiting_us


def parts_of(call: TracedCall, whole_us: float, stepwise: TracedCall | None = None) -> list[Part]:
    """Split `whole_us` into parts. If the call replays a CUDA graph, `stepwise` is a trace of it without one."""
    parts = _on_gpu(call, whole_us, stepwise) if call.on_gpu else _on_cpu(call, whole_us)
    is_compiled = any(stretch.is_step for stretch in (stepwise or call).stretches)
    return _with_outside_work(parts, _COMPILED_CALL_US if is_compiled else 2 * _DISPATCH_US)


def _with_outside_work(parts: list[Part], launch_us: float) -> list[Part]:
    launches: Counter[Line] = Counter()
    waits: dict[Line, float] = defaultdict(float)
    for part in parts:
        launches.update(dict.fromkeys(part.place.lines, part.launches))
        for line in part.place.lines[-1:]:
            waits[line] += part.waiting_us
    every = max(sum(part.launches for part in parts), 1)

    def is_outside(part: Part) -> bool:
        if part.launches or part.place.phase or not part.place.lines:
            return False
        if own := launches[line := part.place.lines[-1]]:
            return part.waiting_us > launch_us and waits[line] > launch_us * own
        return part.waiting_us > _DISPATCH_US or waits[line] > _DISPATCH_US * every

    return [replace(part, is_outside_torch=True) if is_outside(part) else part for part in parts]


def _on_gpu(call: TracedCall, whole_us: float, stepwise: TracedCall | None) -> list[Part]:
    kernels = call.kernels
    busy = sum(kernel.us for kernel in kernels)
    scale = min(1.0, whole_us / busy) if busy else 1.0
    waits = _scaled(_idle_times(call.stretches, kernels), whole_us - scale * busy)
    parts = [Part(each.place, waiting_us=us) for each, us in zip(call.stretches, waits, strict=True) if us]
    for stretch in _by_step(call, stepwise) if stepwise else call.stretches:
        if stretch.allocated and not stretch.kernels:
            parts.append(Part(stretch.place, allocated=stretch.allocated))
        longest = max(stretch.kernels, key=lambda kernel: kernel.us, default=None)
        for kernel in stretch.kernels:
            part = Part(stretch.place, stretch.name, kernel.name, 1, scale * kernel.us)
            parts.append(replace(part, allocated=stretch.allocated, work=stretch.work) if kernel is longest else part)
    return parts


def _on_cpu(call: TracedCall, whole_us: float) -> list[Part]:
    stretches = call.stretches
    excess = sum(stretch.least_us for stretch in stretches) - whole_us
    cost = min(max(excess, 0.0) / sum(stretch.events for stretch in stretches), _EVENT_US)
    kept = [max(each.least_us - cost * each.events, _LEAST_KEPT * each.least_us) for each in stretches]
    return [
        Part(each.place, each.name, each.name, 1, busy_us=us, allocated=each.allocated, work=each.work)
        if each.name and (each.is_step or any(each.work) or each.least_us > _VIEW_US)
        else Part(each.place, waiting_us=us, allocated=each.allocated)
        for each, us in zip(stretches, _scaled(kept, whole_us), strict=True)
    ]


def _scaled(weights: list[float], total: float) -> list[float]:
    weight = sum(weights)
    return [max(total, 0.0) * (each / weight if weight else 1 / len(weights)) for each in weights]


def _idle_times(stretches: list[Stretch], kernels: list[Kernel]) -> list[float]:
    """The GPU's idle time during each stretch, so that a line which only waits for the GPU is not blamed."""
    starts = [kernel.start for kernel in kernels]
    totals = list(itertools.accumulate((kernel.us for kernel in kernels), initial=0.0))

    def busy_until(time: float) -> float:
        begun = bisect.bisect_right(starts, time)
        return totals[begun - 1] + min(time - starts[begun - 1], kernels[begun - 1].us) if begun else 0.0

    return [max(each.us - busy_until(each.end) + busy_until(each.start), 0.0) for each in stretches]


def _by_step(call: TracedCall, stepwise: TracedCall) -> list[Stretch]:
    """Attribute a CUDA graph's kernels to steps, by matching their names and order with the stepwise trace's."""
    steps = [replace(stretch, kernels=[]) for stretch in stepwise.stretches]
    launchers: dict[tuple[str, str], deque[Stretch]] = defaultdict(deque)
    for step, stretch in zip(steps, stepwise.stretches, strict=True):
        for kernel in stretch.kernels:
            launchers[_IN_GRAPH if stretch.is_step else stretch.name, kernel.name].append(step)
    for stretch in call.stretches:
        strays: list[Kernel] = []
        for kernel in stretch.kernels:
            waiting = launchers[_IN_GRAPH if kernel.in_graph else stretch.name, kernel.name]
            (waiting.popleft().kernels if waiting else strays).append(kernel)
        if strays:  # Such as the copies into and out of the graph.
            steps.append(replace(stretch, kernels=strays, allocated=0))
    return steps
