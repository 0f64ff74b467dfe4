"""Remembers, in the disk cache, what was verified on this machine, so that it is not verified again.

A known plan skips the checks of its kernels, but not the whole model's. A known saved model skips all checks.
"""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compiler.build import has_triton
from compiler.fusion.plan import Plan
from compiler.fusion.spec import KernelSpec
from compiler.ir.device import describe
from compiler.ir.graph import Graph
from compiler.ir.serialization import digest, graph_to_json
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate
from compiler.runtime.launch import Machine
from compiler.support import cache
from compiler.support.torch_private import fp32_precision


def find(key: str) -> Any:
    """What was recorded with the key, or None."""
    return json.loads(cache.get(key) or "null")


def has_plan(key: str | None) -> bool:
    return key is not None and find(key) is not None


def record(key: str, value: Any) -> None:
    cache.put(key, json.dumps(value).encode())


def file_key(checksum: str, device: torch.device, executor: str) -> str:
    return _key(device, checksum, executor, _own_source())


def race_key(machine: Machine, signatures: Sequence[str]) -> str:
    """For the winners among those kernels' candidates."""
    return _key(machine.torch_device, "race", signatures, repr(machine), _own_source())


class PlanKeys:
    """For one graph, with the weights that `inputs` holds at the time."""

    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        self._graph, self._inputs = graph, inputs

    def of(self, plan: Plan, picks: Mapping[KernelSpec, Candidate], machine: Machine) -> str | None:
        """None if a kernel cannot be generated, which its build reports."""
        try:
            sources = [f"{pick} {registry.sources(spec, pick, machine.device)}" for spec, pick in picks.items()]
        except Exception:
            return None
        steps = [(step.spec.signature, step.inputs, step.outputs, step.phase) for step in plan.steps]
        return _key(machine.torch_device, self._graph_digest, steps, sources, self._sums(), repr(machine))

    @functools.cached_property
    def _graph_digest(self) -> str:
        return digest(graph_to_json(self._graph), 64)

    def _sums(self) -> str:
        """Whether a fusion rounds too much depends on the weights."""
        pairs = zip(self._graph.inputs, self._inputs, strict=True)
        weights = [tensor for node, tensor in pairs if node.args["role"] == "weight"]
        return repr([each.sum(dtype=torch.float32 if each.is_floating_point() else None).item() for each in weights])


def _key(device: torch.device, *subject: Any) -> str:
    """With all else that decides which kernels the subject becomes, and what they compute."""
    found = describe(device)
    flags = [*(fp32_precision("cuda", kind) == "tf32" for kind in ("matmul", "conv")), str(torch.get_default_dtype())]
    facts = [subject, repr(found) if found.is_gpu else found.name, flags, torch.__version__]
    if found.is_gpu and has_triton():
        from compiler.build.triton_private import toolchain

        facts.append(toolchain())
    return f"verified {digest(facts, 64)}"


@functools.cache
def _own_source() -> str:
    """A version number would miss an edited checkout."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
