"""Peak memory: the most that a call holds at once beside its weights and inputs, with what its CUDA graphs keep.

Allocations are watched, since the allocator tells its peak only after a reset, which would spoil the user's figures.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import torch

from autotune.profiler_private import allocations, is_profiling

if TYPE_CHECKING:
    from compiler.engine.executable import Executable
    from compiler.engine.program import Program

METHOD = "Peak memory is the most that a call holds at once beside weights and inputs, with what CUDA graphs keep."


def peak_bytes(call: Callable[[], object], device: torch.device, kept: int = 0) -> int | None:
    """The peak of a warm call, plus `kept`. None under the user's own profiler, which ours would end."""
    if is_profiling():
        return None
    return max(itertools.accumulate(allocations(call, device), initial=0)) + kept


def kept_bytes(programs: Collection[Program]) -> int:
    """The block that the programs' CUDA graphs share, and their copies of the arguments."""
    graphed = [program for program in dict.fromkeys(programs) if program.executable.uses_graph]
    return _planned_bytes(graphed) if graphed else 0


def compiled_bytes(programs: Collection[Program]) -> int | None:
    """A call's peak as estimated from the plans. None for training, whose passes keep tensors."""
    if not programs or any(program.inputs.trains for program in programs):
        return None
    plans = [program.executable.plan for program in programs if program.executable.uses_graph]
    return _planned_bytes(programs) + sum(plan.buffers[buffer].nbytes for plan in plans for buffer, _ in plan.outputs)


def _planned_bytes(programs: Collection[Program]) -> int:
    arguments = (each.executable.plan.buffers[buffer] for each in programs for buffer in each.inputs.arguments)
    return max(_working_bytes(each.executable) for each in programs) + sum(each.nbytes for each in arguments)


def _working_bytes(executable: Executable) -> int:
    schedule, buffers = executable.runners[0].schedule, executable.plan.buffers
    outside_arena: dict[int, int] = {}
    peak = 0
    for step, dying in zip(schedule.steps, schedule.dying, strict=True):
        outside_arena |= {buffer: buffers[buffer].nbytes for buffer in step.outputs if buffer not in schedule.offsets}
        peak = max(peak, sum(outside_arena.values()))
        for buffer in dying:
            outside_arena.pop(buffer, None)
    return schedule.arena_bytes + peak
