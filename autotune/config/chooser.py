"""Turn what a file holds into a graph's choices and a search's seeds, trusting none of it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from autotune.config.entries import DeviceKey, GraphEntry, KernelEntry, graph_family
from autotune.config.errors import printable
from autotune.config.nearest import NearestIndex, device_distance
from autotune.config.store import ConfigStore
from compiler.ir.device import Device
from compiler.ir.options import OPTIONS
from compiler.kernels import registry
from compiler.kernels.candidate import ATEN, Candidate, Choices

if TYPE_CHECKING:
    from compiler.fusion.spec import KernelSpec

Match = Literal["exact", "partial", "other_device", "none"]

_OPTION_SEEDS = 3


class StoredChooser:
    """A `compiler.kernels.candidate.Chooser`: the graph's pick, else the signature's best, else a near winner."""

    def __init__(self, store: ConfigStore) -> None:
        self.store = store
        self._index = NearestIndex(store.config, store.skip)
        self._matches: dict[str, set[Match]] = {}
        self._unused_picks: dict[str, set[str]] = {}

    def __call__(self, graph_key: str, device: Device) -> Choices:
        graph = self.graph(graph_key, device)
        found = self._matches[graph_key] = set()
        unused = self._unused_picks[graph_key] = set(graph.picks if graph else ())
        if graph:
            disabled = graph.disabled
            found.add("exact" if graph == self._graph_as_stored(graph_key, device) else "partial")
        else:
            disabled, match = self._borrow_options(graph_key, device)
            found.add(match)

        def pick(spec: KernelSpec) -> Candidate | None:
            unused.discard(spec.signature)
            candidate, match = self._pick(spec, device, graph)
            # A tuned graph also has kernels that are not worth tuning, and they take nothing from its match.
            if match and (graph is None or spec.signature in graph.picks):
                found.add(match)
            return candidate

        return Choices(disabled, pick, formats=graph.formats if graph else None)

    def match_of(self, graph_keys: Iterable[str]) -> Match:
        """How well the file matches these graphs, as they were last compiled."""
        keys = list(graph_keys)
        found = {match for key in keys for match in self._matches.get(key, {"none"})}
        # A pick goes unused when the plan is not the tuned one: the user disabled a fusion, or an upgrade added one.
        if found == {"exact"} and not any(self._unused_picks[key] for key in keys):
            return "exact"
        if found & {"exact", "partial"}:
            return "partial"
        return "other_device" if "other_device" in found else "none"

    def graph(self, graph_key: str, device: Device) -> GraphEntry | None:
        """This device's entry without its unknown options. Its picks are checked only when they are chosen."""
        entry = self._graph_as_stored(graph_key, device)
        if entry is None or entry.disabled <= OPTIONS.keys():
            return entry
        unknown = printable(", ".join(sorted(entry.disabled - OPTIONS.keys())), 60)
        self.store.skip(f"the unknown options of graph {graph_key}: {unknown}")
        return replace(entry, disabled=entry.disabled.intersection(OPTIONS))

    def kernel(self, spec: KernelSpec, device: Device) -> KernelEntry | None:
        """What a search resumes from: this device's entry for this template, with only usable candidates in `best`."""
        section = self.store.config.sections.get(DeviceKey.of(device))
        stored = section.kernels.get(spec.signature, self.store.skip) if section else []
        entry = next((entry for entry in stored if entry.version == spec.version), None)
        if entry is None:
            return None
        best = tuple(timing for timing in entry.best if self._accepts(spec, timing.candidate, device))
        if best[:1] == entry.best[:1]:
            return replace(entry, best=best)
        # The true winner may be any of those tried, so they all get another chance.
        tried = frozenset(timing.candidate for timing in best)
        return replace(entry, best=best, tried=tried, finished=False, spent_s=0.0) if best else None

    def seeds(self, spec: KernelSpec, device: Device, limit: int = 6) -> list[Candidate]:
        """Feasible winners of the nearest entries, most promising first."""
        ranked = [
            (neighbour.distance + place, timing.candidate)
            for neighbour in self._index.neighbours(spec, DeviceKey.of(device))
            for place, timing in enumerate(neighbour.entry.best)
        ]
        distinct = dict.fromkeys(candidate for _, candidate in sorted(ranked))
        return [candidate for candidate in distinct if registry.objection(spec, candidate, device) is None][:limit]

    def option_seeds(self, graph_key: str, device: Device) -> list[frozenset[str]]:
        """The sets of disabled options that won for this graph on other devices or at other shapes."""
        sets = (entry.disabled.intersection(OPTIONS) for _, entry in self._related_graphs(graph_key, device))
        return list(dict.fromkeys(sets))[:_OPTION_SEEDS]

    def _graph_as_stored(self, graph_key: str, device: Device) -> GraphEntry | None:
        section = self.store.config.sections.get(DeviceKey.of(device))
        return next(iter(section.graphs.get(graph_key, self.store.skip)), None) if section else None

    def _related_graphs(self, graph_key: str, device: Device) -> list[tuple[DeviceKey, GraphEntry]]:
        """This graph's entries on any device or at other shapes, nearest first."""
        here, family = DeviceKey.of(device), graph_family(graph_key)
        related: list[tuple[DeviceKey, GraphEntry]] = []
        sections = self.store.config.sections
        for there in sorted(sections, key=lambda there: (device_distance(here, there), there)):
            graphs = sections[there].graphs
            shapes = sorted(key for key in graphs.raw if key.startswith(family + "-")) if family else []
            for key in dict.fromkeys([graph_key, *shapes[:8]]):
                related += [(there, entry) for entry in graphs.get(key, self.store.skip)]
        return related

    def _borrow_options(self, graph_key: str, device: Device) -> tuple[frozenset[str], Match]:
        related = self._related_graphs(graph_key, device)
        for there, entry in related:
            # On a GPU the best options turn on the shape: a CUDA graph matters at batch 1 and not at 256.
            if there.arch == device.arch and (entry.key == graph_key or not device.is_gpu):
                return entry.disabled.intersection(OPTIONS), _borrowed(there, device)
        elsewhere = any(there != DeviceKey.of(device) for there, _ in related)
        return frozenset(), "other_device" if elsewhere else "none"

    def _pick(
        self, spec: KernelSpec, device: Device, graph: GraphEntry | None
    ) -> tuple[Candidate | None, Match | None]:
        if list(registry.spaces(spec, device)) == [ATEN.variant]:
            return None, None
        pick = graph.picks.get(spec.signature) if graph else None
        if pick and pick.version == spec.version and self._accepts(spec, pick.candidate, device):
            return pick.candidate, "exact"
        if (entry := self.kernel(spec, device)) and entry.best:
            return entry.best[0].candidate, "partial"
        neighbours = self._index.neighbours(spec, DeviceKey.of(device))
        for neighbour in neighbours:
            if neighbour.can_replace_default(spec):
                for _, candidate in neighbour.entry.best:
                    if registry.objection(spec, candidate, device) is None:
                        return candidate, _borrowed(neighbour.device, device)
        return None, "none"

    def _accepts(self, spec: KernelSpec, candidate: Candidate, device: Device) -> bool:
        reason = registry.objection(spec, candidate, device)
        if reason is not None:
            self.store.skip(f"'{printable(candidate, 120)}' for {spec.signature}: {printable(reason).rstrip('.')}")
        return reason is None


def _borrowed(there: DeviceKey, device: Device) -> Match:
    return "partial" if there == DeviceKey.of(device) else "other_device"
