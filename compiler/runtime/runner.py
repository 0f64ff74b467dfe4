"""Runs a plan's steps one after another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from compiler.graph import TensorType
from compiler.layout import allocate
from compiler.plan import Plan, Step
from compiler.runtime.arena import last_uses, plan_arena
from compiler.runtime.launch import Kernel
from compiler.spec import KernelSpec

Buffers = dict[int, Tensor]


def view_of(buffer: Tensor, tensor: TensorType, offset: int = 0) -> Tensor:
    return buffer.as_strided(tensor.shape, tensor.strides, int(buffer.storage_offset()) + offset)


def run_steps(
    steps: Sequence[Step],
    dying: Sequence[list[int]],
    buffers: Buffers,
    launch: Callable[[Step, list[Tensor]], Sequence[Tensor]],
) -> None:
    for step, finished in zip(steps, dying, strict=True):
        operands = zip(step.inputs, step.spec.graph.inputs, strict=True)
        inputs = [view_of(buffers[slot.buffer], node.type, slot.offset) for slot, node in operands]
        buffers.update(zip(step.outputs, launch(step, inputs), strict=True))
        for buffer in finished:
            del buffers[buffer]


class Runner:
    """The steps of one call, on planned buffers."""

    def __init__(self, plan: Plan, kernels: Mapping[KernelSpec, Kernel], device: torch.device) -> None:
        self._plan, self._kernels, self._device, self._steps = plan, kernels, device, plan.call_steps
        results = {buffer for buffer, _ in plan.outputs}
        self._dying = last_uses(self._steps, results)
        placed = {buffer for step in self._steps if not kernels[step.spec].allocates for buffer in step.outputs}
        self._offsets, self.arena_bytes = plan_arena(self._steps, self._dying, plan.buffers, placed - results)

    def __call__(self, given: Buffers) -> list[Tensor]:
        """`given` holds the graph's inputs and the results of the steps that run once."""
        arena = torch.empty(self.arena_bytes, dtype=torch.uint8, device=self._device)

        def place(buffer: int) -> Tensor:
            tensor = self._plan.buffers[buffer]
            if buffer not in self._offsets:
                return allocate(tensor, self._device)
            start = self._offsets[buffer]
            return view_of(arena[start : start + tensor.nbytes].view(tensor.dtype), tensor)

        def launch(step: Step, inputs: list[Tensor]) -> Sequence[Tensor]:
            kernel = self._kernels[step.spec]
            return kernel(inputs, None if kernel.allocates else [place(buffer) for buffer in step.outputs])

        buffers = dict(given)
        run_steps(self._steps, self._dying, buffers, launch)
        return [view_of(buffers[buffer], tensor) for buffer, tensor in self._plan.outputs]
