"""A captured graph as it would run on a GPU that is somewhere else."""

from __future__ import annotations

import threading
from dataclasses import replace
from typing import Any

import torch

from compiler.engine.choosing import defaults
from compiler.engine.planning import LAUNCH_OPTIONS, Planner
from compiler.fusion.plan import Plan
from compiler.ir.device import Device
from compiler.ir.serialization import digest, type_to_json
from compiler.kernels.candidate import Choices, Chooser, picks_from_json, picks_to_json
from compiler.runtime.launch import Machine


class SharedGraph:
    """A graph and its plans, which are the same for every kind of GPU, so that all searches share them."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner.for_gpu()
        self.key = self._planner.key
        inputs = [(type_to_json(node.type), node.args["role"]) for node in self._planner.graph.inputs]
        self.message = {"name": digest([self.key, inputs], 16), "inputs": inputs}
        self._lock = threading.Lock()

    def plan_for(self, disabled: frozenset[str]) -> Plan:
        with self._lock:
            return self._planner.plan_for(disabled)


class RemotePlan:
    """Proxy for a station's executable. Its picks and options are predictions until the station has run it."""

    fallbacks = ()

    def __init__(self, graph: SharedGraph, choices: Choices, device: Device) -> None:
        self.graph, self.plan, self.disabled = graph, graph.plan_for(choices.disabled), choices.disabled
        machine = Machine(torch.device("cpu"), device)
        self.picks = {
            spec.signature: choices.pick(spec) or defaults(spec, machine)[0] for spec, _ in self.plan.tunable()
        }
        self.options = self.plan.options

    def to_message(self) -> dict[str, Any]:
        """The plan as JSON for a station, without the user's file names or source lines."""
        plan = replace(self.plan, steps=tuple(replace(step, origins=()) for step in self.plan.steps))
        choices = {"picks": picks_to_json(self.picks), "disabled": sorted(self.disabled)}
        return {"name": digest([self.graph.key, choices], 16), "plan": plan.to_json(), **choices}

    def learn(self, outcome: dict[str, Any]) -> None:
        self.picks = picks_from_json(outcome["picks"])
        self.options = self.plan.options | LAUNCH_OPTIONS.intersection(outcome["options"])

    def release(self) -> None:
        """Does nothing: the memory is on the station."""


class RemoteProgram:
    """The `Tunable` for a graph on a remote GPU."""

    def __init__(self, graph: SharedGraph, device: Device, chooser: Chooser, disabled: frozenset[str]) -> None:
        self.key, self.device, self.plan_for = graph.key, device, graph.plan_for
        self._graph, self._disabled = graph, disabled
        self.executable = self.assemble(chooser(self.key, device))

    def assemble(self, choices: Choices) -> RemotePlan:
        return RemotePlan(self._graph, replace(choices, disabled=choices.disabled | self._disabled), self.device)

    def record(self, executable: RemotePlan) -> None:
        """Does nothing: a station captures the CUDA graph when it times the plan."""

    def install(self, executable: RemotePlan) -> None:
        self.executable = executable
