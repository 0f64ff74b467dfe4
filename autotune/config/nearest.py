"""Find the stored kernels that most resemble one that was never tuned here."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from autotune.config.entries import DeviceKey, KernelEntry
from autotune.config.tables import Complain, TunedConfig

if TYPE_CHECKING:
    from compiler.fusion.spec import KernelSpec

# Distances are in doublings of one size.
_NEAR_ENOUGH = 2.0
_OTHER_LAYOUT = 0.1
_OTHER_TEMPLATE = 0.2
_SAME_ARCH = 0.5
_SAME_VENDOR = 1.5
_OTHER_HARDWARE = 4.0
_OTHER_FAMILY = 3.0
_OTHER_DTYPE = 3.0

_PER_GROUP = 8
_MOST_NEIGHBOURS = 16


@dataclass(frozen=True)
class Neighbour:
    device: DeviceKey
    entry: KernelEntry
    distance: float

    def can_replace_default(self, spec: KernelSpec) -> bool:
        """Whether its winner, untimed, is a better bet than the computed default. Any neighbour can seed a search."""
        return self.distance <= _NEAR_ENOUGH + _OTHER_LAYOUT and self.entry.version <= spec.version


def device_distance(here: DeviceKey, there: DeviceKey) -> float:
    if here == there:
        return 0.0
    if here.arch == there.arch:
        return _SAME_ARCH
    return _SAME_VENDOR if _lineage(here.arch) == _lineage(there.arch) else _OTHER_HARDWARE


def _lineage(arch: str) -> str:
    # Triton's dot uses no tensor cores before sm80, so quite other candidates win there.
    return "sm7" if arch.startswith("sm7") else arch[:2]


class _Group:
    """One device's entries of one kind that name the same sizes, as arrays."""

    def __init__(self, raws: list[dict[str, Any]], names: tuple[str, ...]) -> None:
        self.signatures: list[str] = [raw["signature"] for raw in raws]
        self.names = names
        self.logs = np.array([[_log(raw["sizes"][name]) for name in names] for raw in raws])
        # Hashes only shortlist; the distance that counts is taken from the decoded entry.
        self.families = np.array([hash(str(raw.get("family"))) for raw in raws])
        self.dtypes = np.array([hash(str(raw.get("dtype"))) for raw in raws])

    def closest(self, spec: KernelSpec) -> list[str]:
        distances = np.abs(self.logs - [_log(spec.sizes[name]) for name in self.names]).sum(axis=1)
        distances += _OTHER_FAMILY * (self.families != hash(spec.family))
        distances += _OTHER_DTYPE * (self.dtypes != hash(spec.dtype))
        count = min(_PER_GROUP, len(distances))
        return [self.signatures[index] for index in np.argpartition(distances, count - 1)[:count]]


class NearestIndex:
    """Finds the stored entries nearest to a kernel. Each kind of kernel is indexed at its first lookup."""

    def __init__(self, config: TunedConfig, complain: Complain) -> None:
        self._config = config
        self._complain = complain
        self._groups: dict[tuple[DeviceKey, str], dict[tuple[str, ...], _Group]] = {}

    def neighbours(self, spec: KernelSpec, here: DeviceKey) -> list[Neighbour]:
        """Nearest first. The kernel's own entries, of any device and template version, are among them."""
        return heapq.nsmallest(
            _MOST_NEIGHBOURS,
            self._shortlist(spec, here),
            key=lambda found: (found.distance, found.device, found.entry.signature, -found.entry.version),
        )

    def _shortlist(self, spec: KernelSpec, here: DeviceKey) -> Iterator[Neighbour]:
        for device, section in self._config.sections.items():
            group = self._groups_of(device, spec.kind).get(tuple(sorted(spec.sizes)))
            for signature in dict.fromkeys([spec.signature, *(group.closest(spec) if group else ())]):
                for entry in section.kernels.get(signature, self._complain):
                    yield Neighbour(device, entry, device_distance(here, device) + _distance(spec, entry))

    def _groups_of(self, device: DeviceKey, kind: str) -> dict[tuple[str, ...], _Group]:
        if (device, kind) not in self._groups:
            table, prefix = self._config.sections[device].kernels.raw, kind + "-"
            by_names = defaultdict(list)
            # Sorted, so that ties fall the same way however the file was ordered.
            for signature in sorted(name for name in table if name.startswith(prefix)):
                for raw in table[signature]:
                    if type(raw.get("sizes")) is dict:
                        by_names[tuple(sorted(raw["sizes"]))].append(raw)
            self._groups[device, kind] = {names: _Group(raws, names) for names, raws in by_names.items()}
        return self._groups[device, kind]


def _distance(spec: KernelSpec, entry: KernelEntry) -> float:
    distance = _OTHER_TEMPLATE * (entry.version != spec.version)
    if entry.signature == spec.signature:
        return distance
    distance += _OTHER_FAMILY * (entry.family != spec.family) + _OTHER_DTYPE * (entry.dtype != spec.dtype)
    return distance + _OTHER_LAYOUT + _size_distance(spec.sizes, entry.sizes)


def _size_distance(ours: Mapping[str, int], theirs: Mapping[str, int]) -> float:
    gaps = [abs(_log(size) - _log(theirs.get(name))) for name, size in ours.items()]
    # One size four times as large changes the best tile more than two sizes twice as large.
    return sum(gap * max(gap, 1.0) for gap in gaps)


def _log(size: Any) -> float:
    return math.log2(size) if type(size) in (int, float) and 1 <= size < 2**63 else 0.0
