"""Verifies each kernel, and then the plan as a whole, against ATen on real values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from compiler.engine.choosing import Builds, build_for_target, defaults, kernel_failure
from compiler.engine.inputs import Inputs
from compiler.engine.planning import Planner
from compiler.engine.racing import Race
from compiler.engine.settings import Fallback, Settings
from compiler.fusion.plan import Plan, Step
from compiler.fusion.spec import KernelSpec
from compiler.ir.device import target_device
from compiler.ir.graph import Graph
from compiler.kernels.candidate import ATEN, Candidate
from compiler.runtime.arena import last_uses
from compiler.runtime.launch import Kernel, Machine
from compiler.runtime.runner import Buffers, run_steps, view_of
from compiler.support.draws import private_draws
from compiler.support.errors import KernelError, UnsuitableError
from compiler.support.memory import recover_memory
from compiler.verify import verified_cache
from compiler.verify.accuracy import are_constant
from compiler.verify.checking import Expectation, run_poisoned

KnownKernels = set[tuple[str, Candidate]]
"""Signatures, each with a candidate that needs no check."""
ModelCheck = Callable[[list[Tensor]], bool]
"""Whether a plan's outputs pass the whole model's check. If so, the plan needs no references of its own."""


class RoundsTooMuch(Exception):
    """A plan misses the accuracy rule by little. The arguments are the option that may be the cause, and the miss."""


def rounding_option(plan: Plan) -> str | None:
    """One that the plan uses, and that rounds where eager does not."""
    return next((name for name in ("tf32", "fold_batch_norm") if name in plan.options), None)


@dataclass
class Verified:
    """A plan with the kernels that passed, and what is to be said of those that did not."""

    plan: Plan
    machine: Machine
    constants: Buffers
    kernels: dict[KernelSpec, Kernel] = field(default_factory=dict)
    fallbacks: list[Fallback] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Verifier:
    """For one graph. It remembers what was right, so that the tuner's further plans are checked only where new."""

    def __init__(self, planner: Planner, inputs: Inputs, settings: Settings) -> None:
        self._graph, self._tf32, self._inputs, self._settings = planner.graph, bool(planner.tf32), inputs, settings
        self._cache_keys = verified_cache.PlanKeys(planner.graph, inputs.tensors)
        self._right_plans: set[int] = set()
        self._known: KnownKernels = set()

    def verify(
        self, plan: Plan, builds: Builds, race: Race, is_known_right: bool, check: ModelCheck | None
    ) -> Verified:
        """Raises `RoundsTooMuch`, or a `KernelError` if the plan as a whole is plainly wrong."""
        inputs, picks, settings = self._inputs, builds.picks, self._settings
        settings.on_phase("build")
        race.start(builds)
        key = None if is_known_right else self._cache_keys.of(plan, picks, builds.machine)
        if is_known_right or verified_cache.has_plan(key):
            self._right_plans.add(id(plan))
            self._known.update((spec.signature, pick) for spec, pick in picks.items())
        verified = Verified(plan, builds.machine, inputs.folder.fold(plan, inputs.tensors))
        expect = functools.partial(_expect, self._graph, inputs.tensors, self._tf32, verified, "the plan as a whole")
        # A training plan has no reference: the library's attention, whose dropout its backward pass repeats, has no
        # wider form. Its kernels and the whole model are still checked.
        is_open = id(plan) not in self._right_plans and not inputs.trains
        expectation = expect() if is_open and not check else None
        if settings.target:
            verified.fallbacks += build_for_target(plan, target_device(settings.target), settings.strict)
        settings.on_phase("check")
        outputs = verify_kernels(verified, inputs.tensors, builds, self._known, settings.strict)
        if is_open and check and not check(outputs):
            expectation = expect()  # It tells a wrong plan from a wrong capture.
        near_miss = expectation and self._near_miss(expectation, outputs)
        if near_miss and (option := rounding_option(plan)):
            raise RoundsTooMuch(option, near_miss)
        self._right_plans.add(id(plan))
        del expectation, outputs
        if winners := race.finish(verified, inputs.tensors, builds):
            picks = {**picks, **winners}
            key = self._cache_keys.of(plan, picks, builds.machine)
            self._known.update((spec.signature, pick) for spec, pick in winners.items())
        went_as_picked = all(verified.kernels[spec].candidate == pick for spec, pick in picks.items())
        if key and went_as_picked and not (near_miss or verified.notes or verified.fallbacks or self._proves_nothing()):
            verified_cache.record(key, True)
        return verified

    def _proves_nothing(self) -> bool:
        return are_constant([self._inputs.tensors[place] for place in self._inputs.arguments])

    def _near_miss(self, expectation: Expectation, outputs: list[Tensor]) -> str | None:
        """A miss that is small enough to be rounding. One with no cure here is left to the whole model's check."""
        try:
            expectation.check(outputs, alone=False)
        except UnsuitableError as error:
            return str(error)
        except KernelError as error:
            cure = "\nWithout strict=True the fusion at fault turns itself off." if self._settings.strict else ""
            raise KernelError(f"The plan as a whole is wrong: {error}.{cure}") from None
        return None


def verify_kernels(
    verified: Verified, tensors: Sequence[Tensor], builds: Builds, known: KnownKernels, strict: bool
) -> list[Tensor]:
    """Run the plan once, and fill in `verified`. Each kernel is checked at its first step, on that step's operands."""

    def run(step: Step, operands: list[Tensor]) -> Sequence[Tensor]:
        if kernel := verified.kernels.get(step.spec):
            return kernel(operands)
        verified.kernels[step.spec], outputs = _first_right(step, operands, verified, builds, known, strict)
        return outputs

    plan, buffers = verified.plan, dict(enumerate(tensors)) | verified.constants
    with private_draws():
        run_steps(plan.call_steps, last_uses(plan.call_steps, {buffer for buffer, _ in plan.outputs}), buffers, run)
    return [view_of(buffers[buffer], tensor) for buffer, tensor in plan.outputs]


def _first_right(
    step: Step, operands: list[Tensor], verified: Verified, builds: Builds, known: KnownKernels, strict: bool
) -> tuple[Kernel, Sequence[Tensor]]:
    """The first candidate that builds and is right, or else ATen. With its outputs."""
    spec, machine, unsuitable = step.spec, builds.machine, None
    expect = functools.cache(lambda: _expect(spec.graph, operands, spec.tf32, verified, f"{spec.label} on its own"))
    for candidate in _candidates(spec, builds):
        if candidate == ATEN:
            if unsuitable:
                verified.notes.append(f"{spec.label} runs in ATen, since as our kernel {unsuitable}.")
            break
        try:
            builds.wait_for(spec, candidate)
            kernel = Kernel(spec, candidate, machine)
            expectation = None if (spec.signature, candidate) in known else expect()
            outputs = run_poisoned(kernel, operands, machine.torch_device)
            if expectation:
                expectation.check(outputs)
        except torch.OutOfMemoryError:
            raise
        except UnsuitableError as error:
            unsuitable = str(error)
        except Exception as error:
            verified.fallbacks.append(kernel_failure(step, error, strict))
            break
        else:
            known.add((spec.signature, candidate))
            return kernel, outputs
    kernel = Kernel(spec, ATEN, machine)
    return kernel, kernel(operands)


def _candidates(spec: KernelSpec, builds: Builds) -> Iterator[Candidate]:
    """Lazily, since ranking the defaults takes time."""
    if pick := builds.picks.get(spec):
        yield pick
    yield from (candidate for candidate in defaults(spec, builds.machine) if candidate != pick)


def _expect(graph: Graph, tensors: Sequence[Tensor], tf32: bool, verified: Verified, what: str) -> Expectation | None:
    device = verified.machine.torch_device
    try:
        return Expectation(graph, tensors, device, tf32)
    except torch.OutOfMemoryError:
        verified.notes.append(f"Memory was too short to check {what}.")
    recover_memory(device)
    return None
