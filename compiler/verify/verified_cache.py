"""Remembers, in the disk cache, the plans whose every kernel was right on this machine with these weights.

Such a plan is not checked kernel by kernel again. The check of the whole model always runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from compiler.fusion.plan import Plan
from compiler.fusion.spec import KernelSpec
from compiler.ir.graph import Graph
from compiler.ir.serialization import digest, graph_to_json
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate
from compiler.runtime.launch import Machine
from compiler.support import cache


class Proofs:
    def __init__(self, graph: Graph, example: Sequence[Tensor], machine: Machine) -> None:
        self._graph, self._example, self._machine = graph, example, machine

    def key(self, plan: Plan, picks: Mapping[KernelSpec, Candidate]) -> str | None:
        """None if a kernel cannot be generated, which its build reports."""
        try:
            sources = [f"{pick} {registry.sources(spec, pick, self._machine.device)}" for spec, pick in picks.items()]
        except Exception:
            return None
        steps = [(step.spec.signature, step.inputs, step.outputs, step.phase) for step in plan.steps]
        facts = [self._graph_digest, steps, sources, self._sums(), repr(self._machine), torch.__version__]
        if self._machine.device.is_gpu:
            from compiler.build.triton_private import toolchain

            facts.append(toolchain())
        return f"proof {digest(facts, 64)}"

    @cached_property
    def _graph_digest(self) -> str:
        return digest(graph_to_json(self._graph), 64)

    def _sums(self) -> str:
        """Whether a fusion rounds too much depends on the weights."""
        pairs = zip(self._graph.inputs, self._example, strict=True)
        weights = [tensor for node, tensor in pairs if node.args["role"] == "weight"]
        return repr([each.sum(dtype=torch.float32 if each.is_floating_point() else None).item() for each in weights])


def is_proven(key: str | None) -> bool:
    return key is not None and cache.get(key) is not None


def record_proof(key: str | None) -> None:
    if key is not None:
        cache.put(key, b"")
