"""Settles which candidate runs each kernel: the first of its contenders that builds and is right on real values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compiler.build.pool import build
from compiler.engine.settings import Fallback
from compiler.fusion.plan import Plan, Step
from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device
from compiler.kernels import registry
from compiler.kernels.candidate import ATEN, Candidate, Choices
from compiler.runtime.launch import Kernel, Machine
from compiler.support.errors import KernelError, UnsuitableError, summarize
from compiler.support.memory import recover_memory
from compiler.verify.checking import Expectation, run_poisoned

_MOST_DEFAULTS = 3


def defaults(spec: KernelSpec, machine: Machine) -> list[Candidate]:
    """The default, and what to try if it does not suit. The interpreter is there to run generated code."""
    ranked = registry.suggestions(spec, machine.device)
    if machine.interprets:
        ranked.sort(key=lambda candidate: not candidate.settings)
    best = [candidate for candidate in ranked[:_MOST_DEFAULTS] if candidate != ATEN or candidate is ranked[0]]
    in_torch = [candidate for candidate in ranked if not candidate.settings]
    return list(dict.fromkeys([*best, *in_torch]))


def start_builds(spec: KernelSpec, candidate: Candidate, device: Device) -> list[Future[Any]]:
    try:
        return [build(source, device) for source in registry.sources(spec, candidate, device)]
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(KernelError(f"its source could not be generated: {summarize(error)}"))
        return [failed]


def _failure(step: Step, error: BaseException, strict: bool) -> Fallback:
    if strict:
        place = f" at {step.where}" if step.where else ""
        cure = "Without strict=True it runs in ATen instead."
        raise KernelError(f"The kernel for {step.spec.label}{place} failed: {summarize(error)}.\n{cure}") from error
    return Fallback("failed", step.spec.label, step.where, summarize(error))


@dataclass
class Selection:
    """Called for each step in turn, with its real operands."""

    plan: Plan
    choices: Choices
    machine: Machine
    strict: bool
    proven: set[tuple[str, Candidate]]
    """Signatures and candidates that were right in an earlier plan of the same graph."""
    kernels: dict[KernelSpec, Kernel] = field(default_factory=dict)
    fallbacks: list[Fallback] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _builds: dict[tuple[KernelSpec, Candidate], list[Future[Any]]] = field(default_factory=dict)

    def start(self) -> dict[KernelSpec, Candidate]:
        """Build every first choice at once."""
        firsts = {spec: next(self._contenders(spec)) for spec, _ in self.plan.tunable()}
        for spec, candidate in firsts.items():
            self._building(spec, candidate)
        return firsts

    def __call__(self, step: Step, inputs: list[Tensor]) -> Sequence[Tensor]:
        spec = step.spec
        if spec in self.kernels:
            return self.kernels[spec](inputs)
        expectation, unsuitable = None, None
        for candidate in self._contenders(spec):
            if candidate == ATEN:
                if unsuitable:
                    self.notes.append(f"{spec.label} runs in ATen, since as our kernel {unsuitable}.")
                break
            try:
                for future in self._building(spec, candidate):
                    future.result()
                kernel = Kernel(spec, candidate, self.machine)
                outputs = run_poisoned(kernel, inputs, self.machine.torch_device)
                if (spec.signature, candidate) not in self.proven:
                    expectation = expectation or self._expect(step, inputs)
                    if expectation:
                        expectation.check(outputs)
            except torch.OutOfMemoryError:
                raise
            except UnsuitableError as error:
                unsuitable = str(error)
            except Exception as error:
                self.fallbacks.append(_failure(step, error, self.strict))
                break
            else:
                self.proven.add((spec.signature, candidate))
                self.kernels[spec] = kernel
                return outputs
        self.kernels[spec] = Kernel(spec, ATEN, self.machine)
        return self.kernels[spec](inputs)

    def _expect(self, step: Step, inputs: list[Tensor]) -> Expectation | None:
        try:
            return Expectation(step.spec.graph, inputs, self.machine.torch_device, step.spec.tf32)
        except torch.OutOfMemoryError:
            self.notes.append(f"Memory was too short to check {step.spec.label} on its own.")
        recover_memory(self.machine.torch_device)
        return None

    def _contenders(self, spec: KernelSpec) -> Iterator[Candidate]:
        pick = None if spec.kind == "aten" else self.choices.pick(spec)
        if pick == ATEN and self.machine.interprets:
            pick = None
        if pick and not registry.objection(spec, pick, self.machine.device):
            yield pick
        yield from (candidate for candidate in defaults(spec, self.machine) if candidate != pick)

    def _building(self, spec: KernelSpec, candidate: Candidate) -> list[Future[Any]]:
        if (spec, candidate) not in self._builds and not self.machine.interprets:
            self._builds[spec, candidate] = start_builds(spec, candidate, self.machine.device)
        return self._builds.get((spec, candidate), [])


def build_for_target(plan: Plan, target: Device, strict: bool) -> list[Fallback]:
    """Build each kernel as it would run on a GPU that need not be present."""
    machine, steps = Machine(torch.device("cpu"), target), {step.spec: step for step in reversed(plan.call_steps)}
    started = {spec: start_builds(spec, defaults(spec, machine)[0], target) for spec in steps}
    fallbacks = []
    for spec, futures in started.items():
        for place, candidate in enumerate(defaults(spec, machine)):
            errors = [future.exception() for future in (start_builds(spec, candidate, target) if place else futures)]
            error = next((error for error in errors if error), None)
            if not isinstance(error, UnsuitableError):
                fallbacks += [_failure(steps[spec], error, strict)] if error else []
                break
    return fallbacks
