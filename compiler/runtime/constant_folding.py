"""Constant folding: runs the steps that no call repeats, such as repacking a frozen model's weights."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence

from torch import Tensor

from compiler.fusion.plan import Plan, Step
from compiler.kernels.candidate import ATEN
from compiler.runtime.arena import last_uses
from compiler.runtime.launch import Kernel, Machine
from compiler.runtime.runner import Buffers, run_steps
from compiler.support.memory import release_cached_memory


class ConstantFolder:
    """For one graph's inputs. Its plans share the results that they have in common, since a search holds several."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._results: weakref.WeakValueDictionary[bytes, Tensor] = weakref.WeakValueDictionary()

    def forget(self) -> None:
        self._results.clear()

    def fold(self, plan: Plan, inputs: Sequence[Tensor]) -> Buffers:
        """The folded buffers that calls read."""
        steps = [step for step in plan.steps if plan.runs_once(step)]
        names = _names(steps, len(inputs))
        read = {slot.buffer for step in plan.call_steps for slot in step.inputs}
        made = read.intersection(buffer for step in steps for buffer in step.outputs)
        known = {buffer: found for buffer in made if (found := self._results.get(names[buffer])) is not None}
        if missing := _steps_for(made - known.keys(), steps):
            buffers = dict(enumerate(inputs))
            release_cached_memory(self._machine.torch_device)
            run_steps(missing, last_uses(missing, made), buffers, self._in_aten)
            for buffer in made - known.keys():
                known[buffer] = self._results[names[buffer]] = buffers[buffer]
        return known

    def update(self, plan: Plan, inputs: Sequence[Tensor], results: Buffers, phase: str) -> None:
        """Compute `results` again, in place, from this phase on."""
        self.forget()
        folded = [step for step in plan.steps if plan.runs_once(step)]
        stale = results.keys() & {
            each for step in plan.steps if step.phase in (phase, "prepare") for each in step.outputs
        }
        steps = _steps_for(stale, folded)

        def in_place(step: Step, operands: list[Tensor]) -> Sequence[Tensor]:
            made = zip(step.outputs, self._in_aten(step, operands), strict=True)
            return [results[buffer].copy_(tensor) if buffer in stale else tensor for buffer, tensor in made]

        run_steps(steps, last_uses(steps, set()), dict(enumerate(inputs)), in_place)
        names = _names(folded, len(inputs))
        self._results.update({names[buffer]: tensor for buffer, tensor in results.items()})

    def _in_aten(self, step: Step, operands: list[Tensor]) -> Sequence[Tensor]:
        return Kernel(step.spec, ATEN, self._machine)(operands)


def _names(steps: Sequence[Step], inputs: int) -> dict[int, bytes]:
    """Equal for buffers that are made in the same way from the same weights."""
    names = {number: str(number).encode() for number in range(inputs)}
    for step in steps:
        recipe = step.spec.signature, [(names[slot.buffer], slot.offset) for slot in step.inputs]
        for number, (buffer, tensor) in enumerate(zip(step.outputs, step.spec.outputs, strict=True)):
            names[buffer] = hashlib.sha256(repr((recipe, number, tensor.device)).encode()).digest()
    return names


def _steps_for(wanted: set[int], steps: Sequence[Step]) -> list[Step]:
    needed, chosen = set(wanted), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.buffers)
            chosen.append(step)
    return chosen[::-1]
