"""The parts of a call, summed by line, by module and by kernel. The `ms` of each table's rows sum to the call's."""

from __future__ import annotations

import linecache
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from autotune.profiling.accounting import Part
from autotune.profiling.peaks import Peaks
from autotune.profiling.places import Line, Place, Shares
from autotune.profiling.source_text import TextOf, line_of
from autotune.profiling.verdict import bound_of

BETWEEN_KERNELS, OUTSIDE_TORCH = "Python and launches", "Work outside torch"

_NO_LINE = Line("", 0)
_NOISE = re.compile(r"^void |\(anonymous namespace\)::|at::native::|at::cuda::|c10::|std::")


@dataclass(kw_only=True)
class Row:
    ms: float = 0.0
    waiting_ms: float = 0.0
    """The part of `ms` in which no kernel ran."""
    launches: int = 0
    allocated_bytes: int = 0
    flops: int = 0
    moved_bytes: int = 0

    def add(self, part: Part) -> None:
        self.ms += part.us / 1e3
        self.waiting_ms += part.waiting_us / 1e3
        self.launches += part.launches
        self.allocated_bytes += part.allocated
        self.flops += part.work.flops
        self.moved_bytes += part.work.nbytes


@dataclass(kw_only=True)
class NestedRow(Row):
    total_ms: float = 0.0
    """With all that it calls."""
    total_allocated_bytes: int = 0
    backward_ms: float = 0.0
    """The part of `total_ms` that computes its gradients."""
    optimizer_ms: float = 0.0

    def include(self, part: Part) -> None:
        self.total_ms += part.us / 1e3
        self.total_allocated_bytes += part.allocated
        self.backward_ms += part.us / 1e3 * (part.place.phase == "backward")
        self.optimizer_ms += part.us / 1e3 * (part.place.phase == "optimizer")


@dataclass
class LineRow(NestedRow):
    file: str
    """Nothing, for the time in which only torch's own code ran."""
    line: int
    code: str


@dataclass
class ModuleRow(NestedRow):
    module: str
    """As `named_modules` has it. The first row, which has no name, is the whole call."""
    kind: str


@dataclass
class KernelRow(Row):
    kernel: str
    op: str
    bound: str = ""


def by_line(parts: Sequence[Part], text_of: TextOf = linecache.getlines) -> list[LineRow]:
    """One row for each source line, the slowest first."""
    rows: dict[Line, LineRow] = {}
    for part in parts:
        lines = part.place.lines or (_NO_LINE,)
        for line in dict.fromkeys(lines):
            if line not in rows:
                rows[line] = LineRow(*line, line_of(text_of, *line))
            rows[line].include(part)
        rows[lines[-1]].add(part)
    return sorted(rows.values(), key=lambda row: -row.ms)


def by_module(parts: Sequence[Part], kinds: Mapping[tuple[str, ...], str]) -> list[ModuleRow]:
    """One row for each module, before its children, which are in the order that they first ran."""
    rows: dict[tuple[str, ...], ModuleRow] = {(): ModuleRow("", kinds.get((), ""))}
    children: dict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
    for part in _with_updates_shared_out(parts):
        for depth in range(len(part.place.module) + 1):
            if (path := part.place.module[:depth]) not in rows:
                rows[path] = ModuleRow(".".join(path), kinds.get(path, ""))
                children[path[:-1]].append(path)
            rows[path].include(part)
        rows[part.place.module].add(part)

    def below(path: tuple[str, ...]) -> list[ModuleRow]:
        return [rows[path], *(row for child in children[path] for row in below(child))]

    return below(())


def _with_updates_shared_out(parts: Sequence[Part]) -> Iterator[Part]:
    """An optimiser's kernels serve many modules at once, so its time goes by their shares of its parameters."""
    times: dict[Shares, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for part in parts:
        if shares := part.place.updated:
            times[shares][0] += part.busy_us
            times[shares][1] += part.waiting_us
        rest = max(1 - sum(share for _, share in shares), 0.0)
        yield replace(part, busy_us=part.busy_us * rest, waiting_us=part.waiting_us * rest) if shares else part
    for shares, (busy, waiting) in times.items():
        for path, share in shares:
            yield Part(Place(module=path, phase="optimizer"), busy_us=share * busy, waiting_us=share * waiting)


def by_size(parts: Sequence[Part]) -> list[KernelRow]:
    """The kernels whose work is known, the slowest first, with a row for each size of problem."""
    rows: dict[object, KernelRow] = {}
    for part in parts:
        if part.work.nbytes and part.us:
            rows.setdefault((part.kernel, part.work), KernelRow(part.kernel, part.op)).add(part)
    return sorted(rows.values(), key=lambda row: -row.ms)


def by_kernel(parts: Sequence[Part], peaks: Peaks) -> list[KernelRow]:
    """One row for each kernel, the slowest first, and one for the time between kernels."""
    rows: dict[tuple[str, str], KernelRow] = {}
    times: dict[tuple[str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for part in parts:
        key = (OUTSIDE_TORCH if part.is_outside_torch else part.kernel, part.op)
        if key not in rows:
            rows[key] = KernelRow(_NOISE.sub("", key[0]) or BETWEEN_KERNELS, part.op)
        rows[key].add(part)
        times[key][bound_of(part, peaks)] += part.us
    for key, row in rows.items():
        row.bound = max(times[key], key=times[key].__getitem__)
    return sorted(rows.values(), key=lambda row: -row.ms)
