"""Chooses a candidate for each kernel, and builds them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import torch

from compiler.build.pool import build
from compiler.engine.settings import Fallback
from compiler.fusion.plan import Plan, Step
from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device
from compiler.kernels import registry
from compiler.kernels.candidate import ATEN, Candidate, Choices
from compiler.runtime.launch import Machine
from compiler.support.errors import KernelError, UnsuitableError, summarize

Picks = Mapping[KernelSpec, Candidate]

_MOST_DEFAULTS = 3


def choose(plan: Plan, choices: Choices, machine: Machine) -> Picks:
    """The tuned candidate where there is one that fits the machine, and else the default."""
    picks = {}
    for spec, _ in plan.tunable():
        pick = choices.pick(spec)
        if not pick or (pick == ATEN and machine.interprets) or registry.objection(spec, pick, machine.device):
            pick = defaults(spec, machine)[0]
        picks[spec] = pick
    return picks


def defaults(spec: KernelSpec, machine: Machine) -> list[Candidate]:
    """The default, and what to try if it does not suit. The interpreter is there to run generated code."""
    ranked = list(registry.suggestions(spec, machine.device))
    if machine.interprets:
        ranked.sort(key=lambda candidate: not candidate.settings)
    best = [candidate for candidate in ranked[:_MOST_DEFAULTS] if candidate != ATEN or candidate is ranked[0]]
    in_torch = [candidate for candidate in ranked if not candidate.settings]
    return list(dict.fromkeys([*best, *in_torch]))


class Builds:
    """The picks' binaries, which are built side by side in other processes."""

    def __init__(self, picks: Picks, machine: Machine) -> None:
        self.picks, self.machine = picks, machine
        self._futures: dict[tuple[KernelSpec, Candidate], list[Future[Any]]] = {}
        self.pending = [future for spec, pick in picks.items() for future in self.start(spec, pick)]

    def wait_for(self, spec: KernelSpec, candidate: Candidate) -> None:
        """Raises the build's error. A candidate that was not picked is built now."""
        for future in self.start(spec, candidate):
            if error := future.exception():
                raise copy.copy(error)  # The future outlives this call, and a traceback would hold its operands.

    def is_ready(self, spec: KernelSpec, candidate: Candidate) -> bool:
        return all(
            each.done() and not each.cancelled() and not each.exception() for each in self.start(spec, candidate)
        )

    def start(self, spec: KernelSpec, candidate: Candidate) -> list[Future[Any]]:
        if (spec, candidate) not in self._futures and not self.machine.interprets:
            self._futures[spec, candidate] = start_builds(spec, candidate, self.machine.device)
        return self._futures.get((spec, candidate), [])


def start_builds(spec: KernelSpec, candidate: Candidate, device: Device) -> list[Future[Any]]:
    try:
        return [build(source, device) for source in registry.sources(spec, candidate, device)]
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(KernelError(f"its source could not be generated: {summarize(error)}"))
        return [failed]


def build_for_target(plan: Plan, target: Device, strict: bool) -> list[Fallback]:
    """Build each kernel as it would run on a GPU that need not be present."""
    machine, steps = Machine(torch.device("cpu"), target), {step.spec: step for step in reversed(plan.call_steps)}
    builds, fallbacks = Builds({spec: defaults(spec, machine)[0] for spec in steps}, machine), []
    for spec, step in steps.items():
        for candidate in defaults(spec, machine):
            try:
                builds.wait_for(spec, candidate)
            except UnsuitableError:
                continue
            except Exception as error:
                fallbacks.append(kernel_failure(step, error, strict))
            break
    return fallbacks


def kernel_failure(step: Step, error: BaseException, strict: bool) -> Fallback:
    if strict:
        place = f" at {step.where}" if step.where else ""
        cure = "Without strict=True it runs in ATen instead."
        raise KernelError(f"The kernel for {step.spec.label}{place} failed: {summarize(error)}.\n{cure}") from error
    return Fallback("failed", step.spec.label, step.where, summarize(error))
