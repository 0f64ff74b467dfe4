"""Launches a plan's steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from compiler.fusion.plan import Part, Plan, Step
from compiler.fusion.spec import KernelSpec
from compiler.ir.graph import TensorType
from compiler.ir.layout import allocate
from compiler.runtime.arena import padded_bytes
from compiler.runtime.launch import Kernel, copy_unless_there
from compiler.runtime.schedule import Schedule, joint_arena, make_schedule
from compiler.runtime.watching import current_watcher
from compiler.support.autocast import NO_AUTOCAST, autocasting
from compiler.support.pacing import give_way

Buffers = dict[int, Tensor]


def view_of(buffer: Tensor, tensor: TensorType, offset: int = 0) -> Tensor:
    return buffer.as_strided(tensor.shape, tensor.strides, int(buffer.storage_offset()) + offset)


def run_steps(
    steps: Sequence[Step],
    dying: Sequence[list[int]],
    buffers: Buffers,
    launch: Callable[[Step, list[Tensor]], Sequence[Tensor]],
) -> None:
    """`launch` may return fresh tensors. Those that are slices of a buffer are then copied there."""
    for step, finished in zip(steps, dying, strict=True):
        give_way()
        operands = zip(step.inputs, step.spec.graph.inputs, strict=True)
        inputs = [view_of(buffers[slot.buffer], node.type, slot.offset) for slot, node in operands]
        _keep(step, launch(step, inputs), buffers)
        for buffer in finished:
            del buffers[buffer]


def _keep(step: Step, results: Sequence[Tensor], buffers: Buffers) -> None:
    for (buffer, part), tensor, result in zip(step.writes, step.spec.outputs, results, strict=True):
        if part is None:
            buffers[buffer] = result
            continue
        if buffer not in buffers:
            buffers[buffer] = allocate(part.whole, result.device)
        copy_unless_there(view_of(buffers[buffer], tensor, part.offset), result)


class Runner:
    """The steps of one call, on planned buffers."""

    def __init__(self, plan: Plan, kernels: Mapping[KernelSpec, Kernel], device: torch.device, parallel: bool) -> None:
        self._plan, self._device = plan, device
        placed = {
            buffer
            for step in plan.call_steps
            for buffer, part in step.writes
            if part or not (kernels[step.spec].allocates or step.overwrites)
        }
        results = {buffer for buffer, _ in plan.outputs}
        self.schedule = schedule = make_schedule(plan, placed - results, parallel)
        self._offsets_with_results, self.block_bytes = dict(schedule.offsets), schedule.arena_bytes
        for buffer in sorted(placed & results):
            self._offsets_with_results[buffer] = self.block_bytes
            self.block_bytes += padded_bytes(plan.buffers[buffer])
        twins = {spec: kernels[spec].twin() for spec in {schedule.steps[place].spec for place in schedule.aside}}
        self._kernels = [
            (twins if place in schedule.aside else kernels)[step.spec] for place, step in enumerate(schedule.steps)
        ]

    @staticmethod
    def share_block(runners: Sequence[Runner], kept: Collection[int]) -> None:
        """For the parts of one plan: each reuses the places that earlier ones are done with, but for `kept`."""
        placed = {buffer for runner in runners for buffer in runner._offsets_with_results}
        layout = joint_arena([(runner._plan, runner.schedule) for runner in runners], placed, kept)
        for runner in runners:
            runner._offsets_with_results, runner.block_bytes = layout

    def __call__(
        self, given: Buffers, side: torch.cuda.Stream | None = None, block: Tensor | None = None
    ) -> list[Tensor]:
        """`given` holds the graph's inputs and the results of the steps that run once.

        With a `block` of `block_bytes`, the planned buffers lie in that, and the results too.
        """
        schedule, places = self.schedule, iter(range(len(self._kernels)))
        arena = torch.empty(schedule.arena_bytes, dtype=torch.uint8, device=self._device) if block is None else block
        offsets = schedule.offsets if block is None else self._offsets_with_results
        streams = _Streams(schedule, side) if side and schedule.aside else None
        watcher = current_watcher()

        def storage(buffer: int) -> Tensor:
            tensor = self._plan.buffers[buffer]
            if buffer not in offsets:
                return allocate(tensor, self._device)
            start = offsets[buffer]
            return view_of(arena[start : start + tensor.nbytes].view(tensor.dtype), tensor)

        def shared(buffer: int, part: Part | None, tensor: TensorType) -> Tensor:
            if buffer not in buffers:
                buffers[buffer] = storage(buffer)
            return view_of(buffers[buffer], tensor, part.offset if part else 0)

        def launch(step: Step, inputs: list[Tensor]) -> Sequence[Tensor]:
            kernel, outputs = self._kernels[place := next(places)], {}
            for number, (buffer, part) in enumerate(step.writes):
                if part or step.overwrites:
                    outputs[number] = shared(buffer, part, step.spec.outputs[number])
                elif not kernel.allocates:
                    outputs[number] = storage(buffer)
            with streams.turn(place) if streams else watcher(step) if watcher else contextlib.nullcontext():
                if kernel.allocates:
                    return kernel.copied_into(inputs, outputs)
                return kernel(inputs, list(outputs.values()))

        buffers = dict(given)
        try:
            with autocasting(NO_AUTOCAST):
                run_steps(schedule.steps, schedule.dying, buffers, launch)
        finally:
            if streams:
                streams.join()
        return [view_of(buffers[buffer], tensor) for buffer, tensor in self._plan.outputs]


class _Streams:
    """The two streams of one run."""

    def __init__(self, schedule: Schedule, side: torch.cuda.Stream) -> None:
        self._schedule, self._side, self._main = schedule, side, torch.cuda.current_stream()
        self._ended = {place: torch.cuda.Event() for place in schedule.waits.values()}
        self._forked = False

    @contextlib.contextmanager
    def turn(self, place: int) -> Iterator[None]:
        if place not in self._schedule.aside:
            if place in self._schedule.waits:
                self._main.wait_event(self._ended[self._schedule.waits[place]])
            yield
            return
        if place - 1 not in self._schedule.aside:
            self._side.wait_stream(self._main)
            self._forked = True
        with torch.cuda.stream(self._side):
            yield
        if place in self._ended:
            self._side.record_event(self._ended[place])

    def join(self) -> None:
        if self._forked:
            self._main.wait_stream(self._side)
