"""A plan's forward pass, and its backward pass if it has one, on one set of weights."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from compiler.fusion.plan import Plan, Step
from compiler.ir.graph import TensorType
from compiler.runtime.cuda_graph import CudaGraph, Workspace
from compiler.runtime.runner import Buffers, Runner
from compiler.support.tensors import copy_of
from compiler.support.torch_private import borrowed

_SEGMENT_BYTES = 32 << 20  # Of gradients. DDP's buckets hold 25 MB.
_MOST_SEGMENTS = 6


class PassPlans:
    """A plan that trains is cut into its forward pass and the segments of its backward pass.

    A part's outputs are those of the graph that it finishes, and then the buffers that it leaves to later parts.
    """

    def __init__(self, plan: Plan, trains: bool, is_step: bool) -> None:
        forward = [step for step in plan.call_steps if step.phase != "backward"]
        backward = [step for step in plan.call_steps if step.phase == "backward"]
        self.read = {slot.buffer for step in backward for slot in step.inputs}
        """All that the backward pass reads, the graph's inputs included."""
        self.plans = [plan]
        self.numbers = [list(range(len(plan.outputs)))]
        """For each part, its outputs' numbers among the graph's."""
        self.carried: list[list[int]] = [[]]
        self.needed_after: list[set[int]] = [set()]
        if trains:
            self._cut(plan, [forward, *([backward] if is_step else _segments(plan, backward))])

    def _cut(self, plan: Plan, parts: Sequence[list[Step]]) -> None:
        writers = {buffer: place for place, steps in enumerate(parts) for step in steps for buffer in step.outputs}
        self.plans, self.numbers, self.carried, self.needed_after = [], [], [], []
        for place, steps in enumerate(parts):
            later = {buffer for step in itertools.chain(*parts[place + 1 :]) for buffer in step.buffers}
            carried = sorted(later.intersection(buffer for step in steps for buffer in step.outputs))
            own = {number: each for number, each in enumerate(plan.outputs) if writers[each[0]] == place}
            outputs = (*own.values(), *((buffer, plan.buffers[buffer]) for buffer in carried))
            self.plans.append(replace(plan, steps=tuple(steps), outputs=outputs))
            self.numbers.append(list(own))
            self.carried.append(carried)
            self.needed_after.append(later)


def _segments(plan: Plan, steps: Sequence[Step]) -> list[list[Step]]:
    """Each gives about as many bytes of gradients, so that hooks, and DDP's all-reduce, need not wait for the last."""
    results = {buffer for buffer, _ in plan.outputs}
    finishers = {buffer: step for step in steps for buffer in results.intersection(step.outputs)}
    share = max(_SEGMENT_BYTES, sum(plan.buffers[buffer].nbytes for buffer in finishers) / _MOST_SEGMENTS)
    segments: list[list[Step]] = [[]]
    filled = 0
    for step in steps:
        if filled >= share:
            segments.append([])
            filled = 0
        segments[-1].append(step)
        filled += sum(plan.buffers[buffer].nbytes for buffer in step.outputs if finishers.get(buffer) is step)
    return segments


class Passes:
    """Each part is one CUDA graph once recorded. What those return lasts until another runs in their workspace."""

    def __init__(self, plans: PassPlans, runners: Sequence[Runner], given: Buffers) -> None:
        self.plans, self._runners, self._given = plans, runners, given
        self.graphs: list[CudaGraph] = []
        self._thread: threading.Thread | None = None
        """The thread that recorded the parts. The libraries have set themselves up for it."""
        self.is_used = False
        """Whether a call of the user's has run it, and not only checks and timings."""
        self.step: tuple[Hashable, CudaGraph] | None = None
        """The key of an `Epilogue`, and one CUDA graph of all parts and that epilogue."""

    def record(self, device: torch.device, workspace: Workspace, calls_libraries: bool, draws: bool) -> None:
        """All at once, since autograd runs a backward pass on a thread of its own."""
        # The graphs must not refer to self: a cycle would hold their memory until the next collection.
        twin, runners, given = Passes(self.plans, self._runners, self._given), self._runners, self._given
        has_branches, nbytes = any(runner.schedule.aside for runner in runners), runners[0].block_bytes
        if len(runners) == 1:

            def run(block: Tensor, side: torch.cuda.Stream) -> list[Tensor]:
                return runners[0](given, side, block)

            def rehearse(block: Tensor, side: torch.cuda.Stream) -> list[Tensor]:
                return runners[0](given | _scratch_copies(given, twin.plans.plans[0].overwritten), side, block)

            warm_up = rehearse if calls_libraries else None
            self.graphs = [CudaGraph(run, device, workspace, nbytes, warm_up, has_branches, draws)]
            return
        carried: Buffers = {}
        graphs = []
        for part in range(len(runners)):
            launch = functools.partial(twin._launch, part, carried)
            graphs.append(
                CudaGraph(launch, device, workspace, nbytes, None if part else twin._all, has_branches, draws)
            )
            # The pool keeps what a library allocated, and lends it to later parts, and to other shapes' graphs.
            graphs[-1].outputs = list(map(borrowed, graphs[-1].outputs))
        self.graphs, self._thread = graphs, threading.current_thread()

    def joined(self, finish: Callable[[Buffers], list[Tensor]], draws: bool) -> CudaGraph:
        """A step's parts, and then `finish` on their results by number. For passes that have been recorded."""
        twin = Passes(self.plans, self._runners, self._given)
        workspace, block = self.graphs[0].workspace, self.graphs[0].block
        assert block is not None
        has_branches = any(runner.schedule.aside for runner in self._runners)

        def run(block: Tensor, side: torch.cuda.Stream) -> list[Tensor]:
            return finish(twin.results(block, side))

        # A warm-up would hold a second copy of all that the libraries keep in the pool.
        warm_up = None if self._thread is threading.current_thread() else twin._all
        graph = CudaGraph(run, block.device, workspace, self._runners[0].block_bytes, warm_up, has_branches, draws)
        graph.outputs = list(map(borrowed, graph.outputs))
        return graph

    def results(self, block: Tensor | None = None, side: torch.cuda.Stream | None = None) -> Buffers:
        """Launches all parts. In a `block`, only a step's results all last to the end."""
        carried: Buffers = {}
        launched = (self._launch(part, carried, block, side) for part in range(len(self._runners)))
        return {
            number: each
            for numbers in self.plans.numbers
            for number, each in zip(numbers, next(launched), strict=False)
        }

    def replay(self) -> None:
        for graph in self.graphs:
            graph.replay()
        if not self.graphs:
            self._all()

    def run(self, part: int, carried: Buffers, directly: bool) -> dict[int, Tensor]:
        """Of a plan that trains. It updates `carried`, and gives its results by their numbers among the graph's.

        Run `directly`, it has memory of its own, and writes to nothing that earlier parts of a forward pass left.
        """
        if directly:
            outputs = self._launch(part, carried)
        else:
            self._carry(part, carried, outputs := self.graphs[part].replay())
        return dict(zip(self.plans.numbers[part], outputs, strict=False))

    def _all(self, block: Tensor | None = None, side: torch.cuda.Stream | None = None) -> list[Tensor]:
        carried: Buffers = {}
        for part in range(len(self._runners)):
            self._launch(part, carried, block, side)
        return []

    def _launch(
        self, part: int, carried: Buffers, block: Tensor | None = None, side: torch.cuda.Stream | None = None
    ) -> list[Tensor]:
        self._carry(part, carried, outputs := self._runners[part](self._given | carried, side, block))
        return outputs

    def _carry(self, part: int, carried: Buffers, outputs: Sequence[Tensor]) -> None:
        for buffer in carried.keys() - self.plans.needed_after[part]:
            del carried[buffer]
        carried.update(zip(self.plans.carried[part], outputs[len(self.plans.numbers[part]) :], strict=True))


def _scratch_copies(given: Buffers, overwritten: Sequence[int]) -> Buffers:
    """For a run whose results nobody reads. Floats index nothing, so all layers' caches can share one copy."""
    copies: dict[Hashable, Tensor] = {}
    keys = {place: TensorType.of(given[place]) if given[place].is_floating_point() else place for place in overwritten}
    for place, key in keys.items():
        if key not in copies:
            copies[key] = copy_of(given[place])
    return {place: copies[key] for place, key in keys.items()}
