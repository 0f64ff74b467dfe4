"""Times the defaults: the kernels with most at stake race their best rivals, on a call's own operands."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from compiler.build.pool import capacity
from compiler.engine.choosing import Builds, Picks
from compiler.engine.kernel_clock import KernelClock
from compiler.engine.settings import Settings
from compiler.fusion.plan import Plan, Step
from compiler.fusion.spec import KernelSpec
from compiler.kernels import registry
from compiler.kernels.candidate import ATEN, Candidate, Choices, picks_from_json, picks_to_json
from compiler.kernels.roofline import floor_us
from compiler.lowering.ops.gradients import GRADIENT_KINDS
from compiler.runtime.arena import last_uses
from compiler.runtime.launch import Kernel, Machine
from compiler.runtime.runner import run_steps
from compiler.support.draws import private_draws
from compiler.support.errors import KernelError
from compiler.support.memory import recover_memory, release_cached_memory
from compiler.verify import verified_cache
from compiler.verify.checking import Expectation, run_poisoned

if TYPE_CHECKING:
    from compiler.engine.verifying import Verified

_LEAST_STAKE_US = 8.0  # In one call. Less is lost in the cost of the call itself.
_LEAST_SHARE = 0.004  # Of the plan's time.
_MOST_RIVALS = 6
_LATER_RIVAL = 0.55  # How likely a rival is to win, relative to the one ranked before it.
_BUILD_S, _TIMING_S = 1.3, 0.02  # For one rival, roughly.
_LEAST_GAIN = 1.04  # A smaller one alone often does not hold in the model.
_SHARE_FOR_BUILDS = 0.6


class Race:
    """For one plan. `choices` has the winners of an earlier race. If there was none, `start` and then `finish` it."""

    def __init__(self, plan: Plan, choices: Choices, machine: Machine, settings: Settings) -> None:
        self._plan, self._machine, self.choices, self._settings = plan, machine, choices, settings
        self._open: dict[KernelSpec, float] = {}
        """The kernels that are to race, each with the least time that its launches could take."""
        self._rivals: dict[KernelSpec, list[Candidate]] = {}
        if not (choices.may_race and can_time(machine)) or torch.are_deterministic_algorithms_enabled():
            return
        floors = {spec: count * floor_us(spec, machine.device) for spec, count in plan.tunable()}
        least = max(_LEAST_STAKE_US, _LEAST_SHARE * sum(floors.values()))
        untuned = {spec: floor for spec, floor in floors.items() if floor >= least and not choices.pick(spec)}
        if not untuned:
            return
        self._key = verified_cache.race_key(machine, sorted(spec.signature for spec in untuned))
        if (stored := verified_cache.find(self._key)) is None:
            self._open = untuned
        else:
            winners = picks_from_json(stored)
            self.choices = replace(choices, pick=lambda spec: choices.pick(spec) or winners.get(spec.signature))

    def start(self, builds: Builds) -> None:
        """Have the likeliest rivals built, after the picks. A later call adds those that there is time for by then."""
        with self._settings.allowance.spending() as seconds:
            entries = [
                (floor * _LATER_RIVAL**rank, spec, rival)
                for spec, floor in self._open.items()
                for rank, rival in enumerate(_rivals(spec, builds.picks[spec], self._machine))
            ]
            entries.sort(key=lambda entry: -entry[0])
            buildable = capacity() * seconds * _SHARE_FOR_BUILDS / _BUILD_S
            self._builds, self._rivals = [], {}
            for _, spec, rival in entries[: int(seconds * (1 - _SHARE_FOR_BUILDS) / _TIMING_S)]:
                if not rival.settings or (buildable := buildable - _build_cost(spec)) > 0:
                    self._builds += builds.start(spec, rival)
                    self._rivals.setdefault(spec, []).append(rival)

    def finish(self, verified: Verified, tensors: Sequence[Tensor], builds: Builds) -> Picks:
        """Run the plan once more, and put each winner that is right in `verified`. Gives the winners."""
        winners: dict[KernelSpec, Candidate] = {}
        if not self._open:
            return winners
        self._settings.on_phase("race")
        with self._settings.allowance.spending() as seconds:
            device, deadline = self._machine.torch_device, time.monotonic() + seconds
            clock = KernelClock(device, self._settings.workspaces[device].streams)
            for late in concurrent.futures.wait(self._builds, seconds * _SHARE_FOR_BUILDS).not_done:
                late.cancel()

            def run(step: Step, operands: list[Tensor]) -> Sequence[Tensor]:
                spec = step.spec
                rivals = [each for each in self._rivals.pop(spec, ()) if builds.is_ready(spec, each)]
                if rivals and (winner := self._winner(verified.kernels[spec], rivals, operands, clock, deadline)):
                    verified.kernels[spec], winners[spec] = winner, winner.candidate
                return verified.kernels[spec](operands)

            steps, buffers = self._plan.call_steps, dict(enumerate(tensors)) | verified.constants
            with private_draws():
                run_steps(steps, last_uses(steps, set()), buffers, run)
        verified_cache.record(self._key, picks_to_json({spec.signature: pick for spec, pick in winners.items()}))
        return winners

    def _winner(
        self, holder: Kernel, rivals: list[Candidate], operands: list[Tensor], clock: KernelClock, deadline: float
    ) -> Kernel | None:
        """The fastest rival that beats the holder and is right. A rival that fails is simply not used."""
        spec, device = holder.spec, self._machine.torch_device
        try:
            time_of = clock.for_operands(spec, operands)
            bar, faster = time_of(holder) / _LEAST_GAIN, []
            for rival in itertools.takewhile(lambda _: time.monotonic() < deadline, rivals):
                kernel = Kernel(spec, rival, self._machine)
                if (time_us := time_of(kernel)) < bar:
                    faster.append((time_us, rival, kernel))
            if not faster:
                return None
            del time_of  # The check needs memory of its own.
            clock.release()
            release_cached_memory(device)
            expectation = Expectation(spec.graph, operands, device, spec.tf32)
            for _, _, kernel in sorted(faster):
                with contextlib.suppress(KernelError):
                    expectation.check(run_poisoned(kernel, operands, device))
                    return kernel
        except RuntimeError:  # Memory is short, or a library refuses to be captured.
            recover_memory(device)
        return None


def can_time(machine: Machine) -> bool:
    return machine.torch_device.type == "cuda" and machine.device.is_gpu


def _rivals(spec: KernelSpec, holder: Candidate, machine: Machine) -> list[Candidate]:
    """The best of each other variant, the library among them, and then the next best of any."""
    ranked = list(registry.suggestions(spec, machine.device))
    if spec.kind not in ("attention", "reduction", *GRADIENT_KINDS):  # Elsewhere `library` is never worse than ATen.
        ranked = [each for each in ranked if each != ATEN]
    firsts = {each.variant: each for each in reversed(ranked)}.values()
    in_order = [*sorted(firsts, key=lambda each: (bool(each.settings), ranked.index(each))), *ranked]
    return [each for each in dict.fromkeys(in_order) if each != holder][:_MOST_RIVALS]


def _build_cost(spec: KernelSpec) -> float:
    """Relative to a GEMM's."""
    return 1.0 if spec.flops else 0.2
