"""A plan that holds a backward pass, run in two halves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiler.engine.executable import Executable
from compiler.engine.pipeline import Assembler
from compiler.engine.selection import Selection
from compiler.fusion.plan import Plan
from compiler.ir.aten import is_random
from compiler.runtime.cuda_graph import CudaGraph, Workspace
from compiler.runtime.runner import Buffers, Runner
from compiler.support.draws import draws_are_private

_LIBRARY_WORK = ("attention", "convolution_backward", "embedding_dense_backward", "pool2d_backward", "with_indices")


class Halves:
    """The plans of the two passes. The forward's outputs are the graph's, then the buffers that it saves."""

    def __init__(self, plan: Plan) -> None:
        forward = tuple(step for step in plan.call_steps if step.phase != "backward")
        backward = tuple(step for step in plan.call_steps if step.phase == "backward")
        written = {buffer for step in forward for buffer in step.outputs}
        self.read = {slot.buffer for step in backward for slot in step.inputs}
        """All that the backward pass reads, the graph's inputs included."""
        early = {number: output for number, output in enumerate(plan.outputs) if output[0] in written}
        late = {number: output for number, output in enumerate(plan.outputs) if number not in early}
        self.early, self.late, self.saved = list(early), list(late), sorted(self.read & written)
        saved = [(buffer, plan.buffers[buffer]) for buffer in self.saved]
        self.forward = replace(plan, steps=forward, outputs=(*early.values(), *saved))
        self.backward = replace(plan, steps=backward, outputs=tuple(late.values()))


class Passes:
    """The two passes on one set of weights. What they return, and `saved`, last until the next forward pass."""

    def __init__(self, halves: Halves, runners: list[Runner], given: Buffers, device: torch.device) -> None:
        self.halves, self._runners, self._given, self._device = halves, runners, given, device
        self._graphs: list[CudaGraph] = []
        self.is_private = draws_are_private()
        self.saved: list[Tensor] = []

    def record(self, workspace: Workspace, has_branches: bool, draws: bool) -> None:
        """Both now, since autograd runs a backward pass on a thread of its own."""
        # The graphs must not refer to self: a cycle would hold their memory until the next collection.
        twin, device = Passes(self.halves, self._runners, self._given, self._device), self._device

        def both(block: Tensor, side: torch.cuda.Stream) -> list[Tensor]:
            return twin._backward(twin._forward(side), side)

        forward = CudaGraph(lambda block, side: twin._forward(side), device, workspace, 0, both, has_branches, draws)
        backward = CudaGraph(lambda block, side: twin._backward(forward.outputs, side), device, workspace, draws=draws)
        self._graphs = [forward, backward]

    def forward(self) -> dict[int, Tensor]:
        """By their numbers among the graph's outputs."""
        self.saved = []
        self.saved = self._run(0, self._forward)
        return dict(zip(self.halves.early, self.saved, strict=False))

    def backward(self) -> dict[int, Tensor]:
        """With the forward's outputs, among which is any gradient that is known beforehand."""
        late = zip(self.halves.late, self._run(1, lambda: self._backward(self.saved)), strict=True)
        return dict(zip(self.halves.early, self.saved, strict=False)) | dict(late)

    def _run(self, half: int, directly: Callable[[], list[Tensor]]) -> list[Tensor]:
        if not self._graphs or torch.cuda.is_current_stream_capturing():
            return directly()
        return self._graphs[half].replay()

    def _forward(self, side: torch.cuda.Stream | None = None) -> list[Tensor]:
        with torch.autocast(self._device.type, enabled=False):
            return self._runners[0](self._given, side)

    def _backward(self, saved: list[Tensor], side: torch.cuda.Stream | None = None) -> list[Tensor]:
        kept = zip(self.halves.saved, saved[len(self.halves.early) :], strict=True)
        with torch.autocast(self._device.type, enabled=False):
            return self._runners[1](self._given | dict(kept), side)


class TrainingExecutable(Executable):
    def __init__(self, selection: Selection, *args: Any) -> None:
        super().__init__(selection, *args)
        self._halves = halves = Halves(self.plan)
        parallel = self.uses_graph and "parallel_branches" not in self.disabled
        make = functools.partial(Runner, kernels=self._kernels, device=self._machine.torch_device, parallel=parallel)
        self._runners = [make(halves.forward), make(halves.backward)]
        self._passes: Passes | None = None
        nodes = [node for step in self.plan.call_steps if step.unsupported for node in step.spec.graph.nodes]
        meant = {node.op for node in nodes if is_random(node) or any(name in node.op for name in _LIBRARY_WORK)}
        self.fallbacks = [each for each in self.fallbacks if each.kind != "unsupported" or each.op not in meant]

    def passes(self) -> Passes:
        """For the weights that the example held when `release` was last called."""
        if self._passes is None or (self.draws and self._passes.is_private != draws_are_private()):
            self._passes = None
            given = dict(enumerate(self._example)) | self.constants()
            passes = Passes(self._halves, self._runners, given, self._machine.torch_device)
            has_branches = any(runner.schedule.aside for runner in self._runners)
            self._recorded(lambda: passes.record(Workspace(self._workspace.streams), has_branches, self.draws))
            self._passes = passes
        return self._passes

    def replay(self) -> None:
        with self._on_device():
            passes = self.passes()
            passes.forward()
            passes.backward()

    def release(self) -> None:
        self._passes = None


class TrainingAssembler(Assembler):
    _executable_type = TrainingExecutable

    def _expect(self, selection: Selection) -> None:
        """Each kernel is checked, and the whole model. A plan has no reference: the library's attention, whose
        dropout its backward pass repeats, has no wider form."""
