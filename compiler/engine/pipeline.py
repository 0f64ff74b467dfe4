"""Makes executables for one captured graph: plans it, builds its kernels and checks them on real values."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import torch
from torch import Tensor

from compiler.build import has_triton
from compiler.engine.executable import Executable
from compiler.engine.planning import LAUNCH_OPTIONS, Planner
from compiler.engine.selection import Selection, build_for_target
from compiler.engine.settings import Fallback, Settings
from compiler.ir.device import describe, target_device
from compiler.ir.options import OPTIONS
from compiler.kernels.candidate import Candidate, Choices
from compiler.runtime.arena import last_uses
from compiler.runtime.constant_folding import Settler
from compiler.runtime.launch import Machine
from compiler.runtime.runner import run_steps, view_of
from compiler.support.draws import private_draws
from compiler.support.errors import KernelError, UnsuitableError, UsageError, summarize
from compiler.support.memory import recover_memory
from compiler.verify.accuracy import are_constant
from compiler.verify.checking import Expectation
from compiler.verify.verified_cache import Proofs, is_proven, record_proof

_ROUNDING_OPTIONS = ("tf32", "fold_batch_norm")  # They round where eager does not.


class Assembler:
    _executable_type: type[Executable] = Executable

    def __init__(self, planner: Planner, example: list[Tensor], device: torch.device, settings: Settings) -> None:
        self._graph, self._example, self._settings = planner.graph, example, settings
        self._streams = settings.workspaces[device].streams
        self.machine = _machine(device, settings)
        self.device = describe(device) if self.machine.interprets else self.machine.device
        self.planner = planner
        self._settle = Settler(self.machine)
        self._proofs = Proofs(planner.graph, example, self.machine)
        self._right_plans: set[int] = set()
        self._proven: set[tuple[str, Candidate]] = set()

    def assemble(self, choices: Choices) -> Executable:
        settings = self._settings
        disabled = choices.disabled | settings.disable
        settings.on_phase("plan")
        plan = self.planner.plan_for(disabled)
        selection = Selection(plan, choices, self.machine.with_options(disabled), settings.strict, self._proven)
        settings.on_phase("build")
        picks = selection.start()
        proof = None if choices.proven else self._proofs.key(plan, picks)
        if choices.proven or is_proven(proof):
            self._right_plans.add(id(plan))
            self._proven.update((spec.signature, pick) for spec, pick in picks.items())
        settled = self._settle(plan, self._example)
        expectation = None if id(plan) in self._right_plans else self._expect(selection)
        if settings.target:
            selection.fallbacks += build_for_target(plan, target_device(settings.target), settings.strict)
        settings.on_phase("check")
        buffers, steps = dict(enumerate(self._example)) | settled, plan.call_steps
        with private_draws():
            run_steps(steps, last_uses(steps, {buffer for buffer, _ in plan.outputs}), buffers, selection)
        outputs = [view_of(buffers[buffer], tensor) for buffer, tensor in plan.outputs]
        near_miss = expectation and self._near_miss(expectation, outputs)
        if near_miss and (rounding := [name for name in _ROUNDING_OPTIONS if name in plan.options]):
            del selection, settled, expectation, buffers, outputs
            executable = self.assemble(replace(choices, disabled=choices.disabled | {rounding[0]}))
            executable.notes.append(f"{rounding[0]} is off, since with it {near_miss}.")
            return executable
        self._right_plans.add(id(plan))
        went_as_picked = all(selection.kernels[spec].candidate == pick for spec, pick in picks.items())
        if went_as_picked and not (near_miss or selection.notes or selection.fallbacks or self._proves_nothing()):
            record_proof(proof)
        shown_for = self.machine.device if self.machine.device.is_gpu else target_device(settings.target or "sm90")
        return self._executable_type(selection, self._example, self._settle, disabled, shown_for, self._streams)

    def assemble_safely(self, choices: Choices) -> Executable:
        """If the plan as a whole is wrong or cannot be made, a fusion is at fault: find it and turn it off."""
        try:
            return self.assemble(choices)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if self._settings.strict:
                raise
            suspects = self._suspects(choices.disabled)
            for names in (*([name] for name in suspects), suspects):
                with contextlib.suppress(Exception):
                    executable = self.assemble(Choices(choices.disabled | set(names), choices.pick))
                    reason = f"this fusion was turned off after a fault: {summarize(error)}"
                    executable.fallbacks.append(Fallback("failed", ", ".join(names), "", reason))
                    return executable
            raise

    def _proves_nothing(self) -> bool:
        inputs = zip(self._graph.inputs, self._example, strict=True)
        return are_constant([tensor for node, tensor in inputs if node.args["role"] == "argument"])

    def _suspects(self, disabled: frozenset[str]) -> list[str]:
        try:
            return sorted(self.planner.plan_for(disabled).options)
        except Exception:
            return sorted(OPTIONS.keys() - disabled - LAUNCH_OPTIONS)

    def _near_miss(self, expectation: Expectation, outputs: list[Tensor]) -> str | None:
        """Raises if the plan is plainly wrong. A near miss with no cure here is for the whole model's check."""
        try:
            expectation.check(outputs, alone=False)
        except UnsuitableError as error:
            return str(error)
        except KernelError as error:
            cure = "\nWithout strict=True the fusion at fault turns itself off." if self._settings.strict else ""
            raise KernelError(f"The plan as a whole is wrong: {error}.{cure}") from None
        return None

    def _expect(self, selection: Selection) -> Expectation | None:
        try:
            return Expectation(self._graph, self._example, self.machine.torch_device, bool(self.planner.tf32))
        except torch.OutOfMemoryError:
            selection.notes.append("Memory was too short to check the plan as a whole.")
        recover_memory(self.machine.torch_device)
        return None


def _machine(device: torch.device, settings: Settings) -> Machine:
    if settings.executor != "interpreter":
        found = describe(device)  # Without Triton a GPU, like a CPU, has only the ATen candidates.
        return Machine(device, replace(found, arch="cpu") if found.is_gpu and not has_triton() else found)
    if device.type != "cpu":
        raise UsageError("The interpreter runs on CPU tensors. Move the model to the CPU, or leave executor out.")
    return Machine(device, target_device(settings.target or "sm90"), interprets=True)
