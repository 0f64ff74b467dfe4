"""What is remembered about one kernel or one graph on one device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import TYPE_CHECKING, Any, NamedTuple

from compiler.kernels.candidate import Candidate, StoredFormats

if TYPE_CHECKING:
    from compiler.fusion.spec import KernelSpec
    from compiler.ir.device import Device

KEPT_CANDIDATES = 4


class DeviceKey(NamedTuple):
    name: str
    arch: str

    @staticmethod
    def of(device: Device | DeviceKey) -> DeviceKey:
        return DeviceKey(device.name, device.arch)

    def __str__(self) -> str:
        return f"{self.name} ({self.arch})"


class Timing(NamedTuple):
    time_us: float
    candidate: Candidate


class Pick(NamedTuple):
    candidate: Candidate
    version: int
    """Of the kernel's template."""


@functools.cache
def library_versions() -> str:
    found = []
    for name in ("nbtune", "torch", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


def graph_family(key: str) -> str:
    """The part of a graph's key that stays the same at other shapes. Empty if the key has no dash."""
    return key.rpartition("-")[0]


def fastest(timings: Iterable[Timing]) -> tuple[Timing, ...]:
    """The best few, each candidate once, fastest first."""
    by_candidate: dict[Candidate, Timing] = {}
    for timing in sorted(timings):
        by_candidate.setdefault(timing.candidate, timing)
    return tuple(by_candidate.values())[:KEPT_CANDIDATES]


@dataclass(frozen=True, kw_only=True)
class _Searched:
    """What both kinds of entry say of their search."""

    label: str = ""
    """For people: a kernel's ops, or a model's class and input shapes. Never a path."""
    finished: bool = False
    budget_s: float = 0.0
    """The largest budget of a whole search that it was part of."""
    tuned_with: str = field(default_factory=library_versions)
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Fields that a later release added, carried along unread."""


@dataclass(frozen=True, kw_only=True)
class KernelEntry(_Searched):
    signature: str
    version: int
    """Of the kernel's template. Entries for several versions of one signature live side by side."""
    family: str
    dtype: str
    sizes: Mapping[str, int]
    best: tuple[Timing, ...] = ()
    """Fastest first."""
    tried: frozenset[Candidate] = frozenset()
    """Every candidate that had its trial, failures and `best` included."""
    spent_s: float = 0.0
    """Search time over all runs."""

    @staticmethod
    def of(
        spec: KernelSpec, times_us: Mapping[Candidate, float], tried: Iterable[Candidate] = (), **progress: Any
    ) -> KernelEntry:
        return KernelEntry(
            signature=spec.signature,
            version=spec.version,
            family=spec.family,
            dtype=spec.dtype,
            sizes=dict(spec.sizes),
            label=spec.label,
            best=fastest(Timing(time, candidate) for candidate, time in times_us.items()),
            tried=frozenset(tried).union(times_us),
            **progress,
        )

    @property
    def time_us(self) -> float:
        return self.best[0].time_us if self.best else float("inf")


@dataclass(frozen=True, kw_only=True)
class GraphEntry(_Searched):
    key: str
    time_us: float
    """One run of the graph with these choices."""
    disabled: frozenset[str] = frozenset()
    """The options that the search turned off; not those that the user did."""
    picks: Mapping[str, Pick] = field(default_factory=dict)
    """By kernel signature."""
    eager_faster: bool = False
    tried: frozenset[str] = frozenset()
    """A digest of each set of choices that was timed."""
    formats: StoredFormats | None = None


Entry = KernelEntry | GraphEntry
