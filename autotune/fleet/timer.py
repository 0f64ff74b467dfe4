"""What a station's child process does beside timing kernels: it describes its GPU, and races whole plans."""

from __future__ import annotations

from typing import Any

import torch

from autotune.measure import timing
from autotune.workers.timer import KernelTimer
from compiler.build import has_triton
from compiler.engine.executable import Executable
from compiler.engine.plan_bench import PlanBench
from compiler.fusion.plan import Plan
from compiler.ir.device import describe
from compiler.ir.serialization import type_from_json
from compiler.kernels.candidate import Choices, picks_from_json, picks_to_json
from compiler.support.errors import KernelError
from compiler.support.memory import recover_memory


class FleetTimer(KernelTimer):
    def __init__(self) -> None:
        super().__init__()
        self._racer: Racer | None = None

    def describe(self) -> dict[str, Any]:
        if not torch.cuda.is_available() or not has_triton():
            raise KernelError("torch finds no GPU there" if has_triton() else "Triton is not installed there")
        return describe(torch.device("cuda", 0)).to_json()

    def prepare(self, spec: dict[str, Any], device: str) -> None:
        self._racer = None
        super().prepare(spec, device)

    def race(self, **arguments: Any) -> dict[str, Any]:
        device = self._take_gpu("cuda")
        if self._racer is None:
            self._benches.clear()
            recover_memory(device)
            self._racer = Racer(device)
        return self._racer.race(**arguments)

    def recover(self) -> bool:
        self._racer = None
        return super().recover()


class Racer:
    """Times two plans against each other. Keeps the last pair and their weights, since the best one recurs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graph: tuple[str, PlanBench] | None = None
        self._executables: dict[str, Executable] = {}

    @torch.no_grad()
    def race(
        self, graph: dict[str, Any], entrants: list[dict[str, Any]], rounds: int, seconds: float, patience: float | None
    ) -> dict[str, Any]:
        wanted = {entrant["name"]: entrant for entrant in entrants}
        self._executables = {name: kept for name, kept in self._executables.items() if name in wanted}
        bench = self._bench(graph)
        for name in wanted.keys() - self._executables.keys():
            choices = Choices.of(wanted[name]["disabled"], picks_from_json(wanted[name]["picks"]))
            try:
                self._executables[name] = bench.assemble(Plan.from_json(wanted[name]["plan"]), choices, patience)
            except TimeoutError:
                return {"late": True}
        first, second = (self._executables[entrant["name"]] for entrant in entrants)
        timings = timing.race(first.replay, second.replay, self._device, rounds, seconds)
        return {"entrants": [_outcome(*each) for each in zip((first, second), timings, strict=True)]}

    def _bench(self, graph: dict[str, Any]) -> PlanBench:
        if self._graph is None or self._graph[0] != graph["name"]:
            self._graph, self._executables = None, {}
            inputs = [(type_from_json(tensor), role) for tensor, role in graph["inputs"]]
            self._graph = graph["name"], PlanBench(inputs, self._device)
        return self._graph[1]


def _outcome(executable: Executable, time: timing.Timing) -> dict[str, Any]:
    return {
        "samples": time.samples,
        "picks": picks_to_json(executable.picks),
        "options": sorted(executable.options),
        "failures": [f"{each.op}: {each.reason}" for each in executable.fallbacks if each.kind == "failed"],
    }
