"""A config in memory. Entries stay raw JSON until they are asked for, so a huge file opens quickly
and whatever this release cannot use is written back as it came."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic

from autotune.config.codec import decode_graph, decode_kernel, encode
from autotune.config.entries import DeviceKey, Entry, GraphEntry, KernelEntry
from autotune.config.errors import EntryError, printable
from autotune.config.merging import E, merge

Complain = Callable[[str], None]


def canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True)


class Table(Generic[E]):
    """One device's kernel entries or graph entries."""

    def __init__(self, id_field: str, decode: Callable[[object], E]) -> None:
        self._id_field = id_field
        self._decode: Callable[[object], E] = decode
        self.raw: dict[str, list[Any]] = defaultdict(list)
        """By signature or graph key; those that have none are under ""."""

    def extend(self, raw_entries: Iterable[Any]) -> None:
        for raw in raw_entries:
            name = raw.get(self._id_field) if type(raw) is dict else None
            self.raw[name if type(name) is str else ""].append(raw)

    def get(self, name: str, complain: Complain = lambda problem: None) -> list[E]:
        """The well-formed entries of this name: one for each template version, newest first."""
        entries, malformed = self._sort_out(name)
        for _, error in malformed:
            complain(f"{printable(name, 60) or 'an entry'}: {error}")
        return entries

    def entries(self, complain: Complain = lambda problem: None) -> Iterator[E]:
        for name in sorted(self.raw):
            yield from self.get(name, complain)

    def malformed(self, name: str) -> dict[str, str]:
        """What is wrong with each bad entry of this name, by its canonical text."""
        return {canonical(raw): str(error) for raw, error in self._sort_out(name)[1]}

    def replace(self, entry: E) -> None:
        """Drop what was stored for the same thing, malformed or not. Other template versions stay."""
        name = name_of(entry)
        others: list[Any] = [
            raw
            for raw in self.raw[name]
            if isinstance(entry, KernelEntry)
            and type(raw.get("version")) in (int, float)
            and raw["version"] != entry.version
        ]
        self.raw[name] = [*others, encode(entry)]

    def to_json(self) -> Iterator[Any]:
        """The entries as JSON values, sorted, with duplicates merged."""
        for name, stored in sorted(self.raw.items()):
            if len(stored) == 1 or all(canonical(raw) == canonical(stored[0]) for raw in stored[1:]):
                yield stored[0]
                continue
            entries, malformed = self._sort_out(name)
            yield from map(encode, entries)
            distinct = {canonical(raw): raw for raw, _ in malformed}
            yield from (distinct[text] for text in sorted(distinct))

    def _sort_out(self, name: str) -> tuple[list[E], list[tuple[Any, EntryError]]]:
        by_version: dict[int, list[E]] = defaultdict(list)
        malformed = []
        for raw in self.raw.get(name, ()):
            try:
                entry = self._decode(raw)
            except EntryError as error:
                malformed.append((raw, error))
            else:
                by_version[version_of(entry)].append(entry)
        newest_first = sorted(by_version, reverse=True)
        return [functools.reduce(merge, by_version[version]) for version in newest_first], malformed


def name_of(entry: Entry) -> str:
    return entry.signature if isinstance(entry, KernelEntry) else entry.key


def version_of(entry: Entry) -> int:
    return entry.version if isinstance(entry, KernelEntry) else 0


@dataclass
class Section:
    """All that was tuned on one kind of device."""

    kernels: Table[KernelEntry] = field(default_factory=lambda: Table("signature", decode_kernel))
    graphs: Table[GraphEntry] = field(default_factory=lambda: Table("key", decode_graph))
    extra: dict[str, Any] = field(default_factory=dict)

    def table_for(self, entry: Entry) -> Table[Any]:
        return self.kernels if isinstance(entry, KernelEntry) else self.graphs


@dataclass
class TunedConfig:
    sections: dict[DeviceKey, Section] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    """Fields that a later release or a person added, carried along unread."""

    def section(self, device: DeviceKey) -> Section:
        return self.sections.setdefault(device, Section())

    def add(self, device: DeviceKey, entry: Entry) -> None:
        """Merge one entry in."""
        self.section(device).table_for(entry).extend([encode(entry)])

    def absorb(self, other: TunedConfig) -> None:
        """Merge a whole config in."""
        merge_extra(self.extra, other.extra)
        for device, theirs in other.sections.items():
            ours = self.section(device)
            merge_extra(ours.extra, theirs.extra)
            ours.kernels.extend(raw for stored in theirs.kernels.raw.values() for raw in stored)
            ours.graphs.extend(raw for stored in theirs.graphs.raw.values() for raw in stored)


def merge_extra(ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    for name, value in theirs.items():
        ours[name] = min(ours.get(name, value), value, key=canonical)
