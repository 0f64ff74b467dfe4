"""A plan's forward pass, and its backward pass if it has one, on one set of weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from compiler.fusion.plan import Plan
from compiler.ir.graph import TensorType
from compiler.runtime.cuda_graph import CudaGraph, Workspace
from compiler.runtime.runner import Buffers, Runner
from compiler.support.tensors import copy_of


class PassPlans:
    """A plan, cut in two if it trains. The forward's outputs are then the graph's, and the buffers that it saves."""

    def __init__(self, plan: Plan, trains: bool) -> None:
        forward = tuple(step for step in plan.call_steps if step.phase != "backward")
        backward = tuple(step for step in plan.call_steps if step.phase == "backward")
        written = {buffer for step in forward for buffer in step.outputs}
        self.read = {slot.buffer for step in backward for slot in step.inputs}
        """All that the backward pass reads, the graph's inputs included."""
        early = {number: output for number, output in enumerate(plan.outputs) if output[0] in written}
        late = {number: output for number, output in enumerate(plan.outputs) if number not in early}
        self.early, self.late, self.saved = list(early), list(late), sorted(self.read & written)
        saved = [(buffer, plan.buffers[buffer]) for buffer in self.saved]
        halves = [
            replace(plan, steps=forward, outputs=(*early.values(), *saved)),
            replace(plan, steps=backward, outputs=tuple(late.values())),
        ]
        self.plans = halves if trains else [plan]


class Passes:
    """Each is one CUDA graph once recorded. What they return, and `saved`, last until the next forward pass."""

    def __init__(self, plans: PassPlans, runners: Sequence[Runner], given: Buffers) -> None:
        self.plans, self._runners, self._given = plans, runners, given
        self.graphs: list[CudaGraph] = []
        self.saved: list[Tensor] = []

    def record(self, device: torch.device, workspace: Workspace, calls_libraries: bool, draws: bool) -> None:
        """All at once, since autograd runs a backward pass on a thread of its own."""
        # The graphs must not refer to self: a cycle would hold their memory until the next collection.
        twin, runners, given = Passes(self.plans, self._runners, self._given), self._runners, self._given
        has_branches = any(runner.schedule.aside for runner in runners)
        if len(runners) == 1:

            def run(block: Tensor, side: torch.cuda.Stream) -> list[Tensor]:
                return runners[0](given, side, block)

            def rehearse(block: Tensor, side: torch.cuda.Stream) -> list[Tensor]:
                return runners[0](given | _scratch_copies(given, twin.plans.plans[0].overwritten), side, block)

            warm_up = rehearse if calls_libraries else None
            self.graphs = [CudaGraph(run, device, workspace, runners[0].block_bytes, warm_up, has_branches, draws)]
            return

        def both(block: Tensor, side: torch.cuda.Stream) -> list[Tensor]:
            return twin._backward(runners[0](given, side), side)

        own = Workspace(workspace.streams)  # Saved activations must outlast the model's other calls.
        forward = CudaGraph(lambda block, side: runners[0](given, side), device, own, 0, both, has_branches, draws)
        backward = CudaGraph(lambda block, side: twin._backward(forward.outputs, side), device, own, draws=draws)
        self.graphs = [forward, backward]

    def replay(self) -> None:
        if len(self._runners) == 1:
            self.graphs[0].replay() if self.graphs else self._runners[0](self._given)
        else:
            self.forward()
            self.backward()

    def forward(self) -> dict[int, Tensor]:
        """Of a plan that trains. The results are by their numbers among the graph's outputs."""
        self.saved = []
        self.saved = self._run(0, lambda: self._runners[0](self._given))
        return dict(zip(self.plans.early, self.saved, strict=False))

    def backward(self) -> dict[int, Tensor]:
        """With the forward's outputs, among which is any gradient that is known beforehand."""
        late = zip(self.plans.late, self._run(1, lambda: self._backward(self.saved)), strict=True)
        return dict(zip(self.plans.early, self.saved, strict=False)) | dict(late)

    def _run(self, number: int, directly: Callable[[], list[Tensor]]) -> list[Tensor]:
        if not self.graphs or torch.cuda.is_current_stream_capturing():
            return directly()
        return self.graphs[number].replay()

    def _backward(self, saved: list[Tensor], side: torch.cuda.Stream | None = None) -> list[Tensor]:
        kept = zip(self.plans.saved, saved[len(self.plans.early) :], strict=True)
        return self._runners[1](self._given | dict(kept), side)


def _scratch_copies(given: Buffers, overwritten: Sequence[int]) -> Buffers:
    """For a run whose results nobody reads. Floats index nothing, so all layers' caches can share one copy."""
    copies: dict[Hashable, Tensor] = {}
    keys = {place: TensorType.of(given[place]) if given[place].is_floating_point() else place for place in overwritten}
    for place, key in keys.items():
        if key not in copies:
            copies[key] = copy_of(given[place])
    return {place: copies[key] for place, key in keys.items()}
