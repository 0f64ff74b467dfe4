"""Reads the events of torch's Chrome trace as the ops of one call, each with its place, kernels and memory."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autotune.profiling.places import Place
from autotune.profiling.work import Work, arithmetic, traffic

CALL, MARKER = "nbtune call", "nbtune#"

Event = dict[str, Any]

_OP = re.compile(r"\w+::\w+")  # Dynamo and autograd also leave spans, around many ops.
_BACKWARD_NODE = "autograd::engine::evaluate_function"
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")  # Not `gpu_user_annotation`, which spans kernels.
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_EVENTS_A_FUNCTION = 0.5


class Marker(NamedTuple):
    """From here on the program is at `place`. With a label, the marker spans one step of a compiled plan instead."""

    place: Place
    label: str = ""
    work: Work = Work()
    functions: int = 0
    """How many Python functions were called since the marker before."""


class Kernel(NamedTuple):
    name: str
    start: float
    us: float
    """Only the part that no earlier kernel covers, so that overlaps count once."""
    in_graph: bool


@dataclass
class Stretch:
    """A stretch of the host's time at one place: an op, or with no name the Python between two ops."""

    name: str
    place: Place
    start: float
    end: float
    work: Work = field(default_factory=Work)
    events: float = 1
    """How many the profiler recorded in it, each at some cost. Tracing a Python call counts as a part of one."""
    is_step: bool = False
    least_us: float = 0.0
    """Its shortest time among the traced calls that ran the same ops, since any one may have been preempted."""
    allocated: int = 0
    kernels: list[Kernel] = field(default_factory=list)

    @property
    def us(self) -> float:
        return self.end - self.start


@dataclass
class TracedCall:
    start: float
    end: float
    stretches: list[Stretch]
    """In order. They cover the call, but for the time that markers took."""
    peak_bytes: int
    on_gpu: bool

    @property
    def kernels(self) -> list[Kernel]:
        return sorted((kernel for each in self.stretches for kernel in each.kernels), key=lambda kernel: kernel.start)


def end_of(event: Event) -> float:
    return event["ts"] + event.get("dur", 0)


def read_call(events: Iterable[Event], markers: Sequence[Marker]) -> TracedCall:
    """Parse the trace, and return its quickest call, which is the least disturbed."""
    timed = sorted((event for event in events if "cat" in event), key=_order)
    windows = [event for event in timed if event["name"] == CALL and event["cat"] == "cpu_op"]
    calls = [_read(timed, window, markers) for window in windows]
    # CUPTI can lose the kernels at either end of a trace.
    call, *others = sorted(calls, key=lambda call: (-len(call.kernels), call.end - call.start))
    twins = [other.stretches for other in others if _course(other) == _course(call)]
    for same in zip(call.stretches, *twins, strict=True):
        same[0].least_us = min(stretch.us for stretch in same)
    return call


def _order(event: Event) -> tuple[float, bool, float]:
    return event["ts"], not event["name"].startswith(MARKER), -end_of(event)


def _course(call: TracedCall) -> list[tuple[str, Place]]:
    return [(stretch.name, stretch.place) for stretch in call.stretches]


def _read(timed: list[Event], window: Event, markers: Sequence[Marker]) -> TracedCall:
    within = [event for event in timed if window["ts"] <= event["ts"] <= end_of(window)]
    stretches, ops = _stretches(window, [event for event in within if event["cat"] == "cpu_op"], markers)
    starts = [stretch.start for stretch in stretches]

    def position(time: float) -> int:
        return max(bisect.bisect_right(starts, time) - 1, 0)

    launched = _kernels(timed, window)
    for time, kernel in launched:
        stretches[position(time)].kernels.append(kernel)

    changes = _memory_changes(within, on_gpu=bool(launched))
    kept = [0] * len(stretches)
    for time, nbytes in changes:
        stretches[position(time)].allocated += max(nbytes, 0)
        kept[position(time)] += nbytes
    for index, stretch in enumerate(stretches):
        if op := ops.get(id(stretch)):
            stretch.work = stretch.work._replace(nbytes=traffic(op["name"], op.get("args", {}), kept[index]))
    peak = max(itertools.accumulate((nbytes for _, nbytes in changes), initial=0))
    return TracedCall(window["ts"], end_of(window), stretches, peak, bool(launched))


class _Backward:
    """Gives each op of a backward pass the place of the op whose gradient it computes, by autograd's numbering."""

    def __init__(self) -> None:
        self._forward: dict[int, Place] = {}
        self._place, self._until = Place(), -1.0

    def see(self, event: Event, place: Place) -> None:
        number = _argument(event, "Sequence number")
        if event["name"].startswith(_BACKWARD_NODE):
            # A leaf's node has no number, and runs as soon as its gradient is there.
            follows = number is None and self._until >= 0
            found = self._place if follows else self._forward.get(-1 if number is None else number, place)
            self._place, self._until = found._replace(phase="backward", updated=()), max(end_of(event), self._until)
        elif number is not None and event["ts"] >= self._until:  # Of the ops that share one, the last makes the node.
            self._forward[number] = place

    def place_of(self, event: Event, place: Place) -> Place:
        return self._place if event["ts"] < self._until else place


def _stretches(window: Event, spans: list[Event], markers: Sequence[Marker]) -> tuple[list[Stretch], dict[int, Event]]:
    """Split a call into stretches, and map each op's to its event. Nested and concurrent ops join the outer one."""
    stretches: list[Stretch] = []
    ops: dict[int, Event] = {}
    place, now, counted_until, charged = Place(), window["ts"], window["ts"], 0
    backward = _Backward()
    for event in spans:
        name = event["name"]
        marker = markers[int(name.removeprefix(MARKER))] if name.startswith(MARKER) else None
        backward.see(event, place)
        if marker is None and not _OP.fullmatch(name):
            continue
        here = backward.place_of(event, place)
        if event["ts"] >= now:
            stretches.append(Stretch("", here, now, event["ts"]))
            if marker is not None:
                _charge(stretches[charged:], marker.functions)
                charged = len(stretches)
            now = min(end_of(event), end_of(window))
            if marker is None:
                stretches.append(Stretch(name, here, event["ts"], now, events=0))
                ops[id(stretches[-1])] = event
            elif marker.label:
                stretches.append(Stretch(marker.label, marker.place, event["ts"], now, marker.work, is_step=True))
        if marker is not None:
            place = place if marker.label else marker.place
            continue
        outer = stretches[-1]
        outer.events += 1
        if id(outer) in ops and event["ts"] >= counted_until and (work := arithmetic(name, event.get("args", {}))):
            outer.work = work._replace(flops=outer.work.flops + work.flops)
            counted_until = end_of(event)  # Attention may be made of GEMMs, which are then counted already.
    stretches.append(Stretch("", place, now, end_of(window)))
    return stretches, ops


def _charge(stretches: list[Stretch], functions: int) -> None:
    python = [stretch for stretch in stretches if stretch.is_step or not stretch.name]
    total = sum(stretch.us for stretch in python) or 1.0
    for stretch in python:
        stretch.events += _EVENTS_A_FUNCTION * functions * stretch.us / total


def _kernels(events: list[Event], window: Event) -> list[tuple[float, Kernel]]:
    """The kernels that the call launched, each with the host's time of launch."""
    launches = {_argument(event, "correlation"): event for event in events if event["cat"] in _LAUNCHES}
    ops = {_argument(event, "External id"): event for event in events if event["cat"] == "cpu_op"}
    found, covered = [], 0.0
    for event in events:
        if event["cat"] not in _ON_DEVICE:
            continue
        # CUPTI does not report every kind of launch, such as that of a graph through the driver.
        launch = launches.get(_argument(event, "correlation") or -1)
        cause = launch or ops.get(_argument(event, "External id") or -1) or event
        in_graph = launch is None or "GraphLaunch" in launch["name"]
        if window["ts"] <= cause["ts"] <= end_of(window):
            start, covered = max(event["ts"], covered), max(end_of(event), covered)
            found.append((cause["ts"], Kernel(event["name"], start, covered - start, in_graph)))
    return found


def _memory_changes(events: list[Event], on_gpu: bool) -> list[tuple[float, int]]:
    changes = (event for event in events if event["name"] == "[memory]")
    return [(each["ts"], each["args"]["Bytes"]) for each in changes if bool(each["args"]["Device Type"]) == on_gpu]


def _argument(event: Event, name: str) -> int | None:
    return event.get("args", {}).get(name)
