"""Shares a call's steps between a main stream and a side stream, and places their buffers so that both can run."""

from __future__ import annotations

import bisect
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from compiler.fusion.plan import Plan, Step
from compiler.kernels.anchors.variant import LAUNCH_US, MEMORY_BYTES_PER_US
from compiler.lowering.ops.gradients import CONVOLUTION_BACKWARD
from compiler.runtime.arena import last_uses, plan_arena

_FLOPS_PER_US = 500e6
_MOST_EXTRA_BYTES = 64 << 20  # What running branches side by side may add to a call's memory.


@dataclass(frozen=True)
class Schedule:
    """Before each run of side steps, the side stream waits for all that the main stream was given."""

    steps: list[Step]
    """In the order of launch, which is also a right order on one stream."""
    aside: frozenset[int]
    waits: dict[int, int]
    """For a main step, the side step that must have ended first."""
    dying: list[list[int]]
    """For each step, the buffers that nothing needs after it."""
    private: set[int]
    """The buffers that the side stream alone touches. They have a region of their own, which it can reuse at once."""
    offsets: dict[int, int]
    """Where each placed buffer lies in the arena."""
    arena_bytes: int


def make_schedule(plan: Plan, placed: Collection[int], in_parallel: bool) -> Schedule:
    """`placed` are the buffers that lie in the arena."""
    steps = plan.call_steps
    reads = _dependencies(steps)
    if not in_parallel:
        return _arrange(plan, reads, set(), placed)
    movable, path = {number for number, step in enumerate(steps) if _may_move(step)}, _longest_path(steps, reads)
    if steps and steps[0].phase == "backward":
        # Nothing waits for a weight's gradient, so it fills the gaps between the kernels that go on to earlier layers.
        return _arrange(plan, reads, movable - _with_sources(reads, path), placed, is_trailing=True)
    serial, branches = _arrange(plan, reads, set(), placed), movable - path
    for wanted in (branches, {number for number in branches if steps[number].phase == "prepare"}):
        if aside := _with_company(reads, wanted):
            schedule = _arrange(plan, reads, aside, placed)
            if schedule.arena_bytes <= serial.arena_bytes + _MOST_EXTRA_BYTES:
                return schedule
    return serial


def _may_move(step: Step) -> bool:
    """Other ops in ATen keep their order, since they may draw random numbers."""
    return step.spec.anchors[0].op == CONVOLUTION_BACKWARD or not (step.spec.kind == "aten" or step.unsupported)


def _dependencies(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, those that must have ended. The slices of a cat lie apart, so their writers wait for none."""
    writers: dict[int, set[int]] = defaultdict(set)
    readers: dict[int, set[int]] = defaultdict(set)
    found = []
    for number, step in enumerate(steps):
        found.append({writer for slot in step.inputs for writer in writers[slot.buffer]})
        if step.overwrites:
            found[-1] |= readers.pop(step.outputs[0], set())
            writers[step.outputs[0]].clear()
        for slot in step.inputs:
            readers[slot.buffer].add(number)
        for buffer in step.outputs:
            writers[buffer].add(number)
    return found


def _estimated_us(step: Step) -> float:
    return LAUNCH_US + max(step.spec.flops / _FLOPS_PER_US, step.spec.nbytes / MEMORY_BYTES_PER_US)


def _longest_path(steps: Sequence[Step], reads: Sequence[set[int]]) -> set[int]:
    finish: list[float] = []
    for step, earlier in zip(steps, reads, strict=True):
        finish.append(_estimated_us(step) + max((finish[number] for number in earlier), default=0.0))
    path: set[int] = set()
    choices: Collection[int] = range(len(steps))
    while choices:
        path.add(last := max(choices, key=finish.__getitem__))
        choices = reads[last]
    return path


def _with_sources(reads: Sequence[set[int]], steps: Collection[int]) -> set[int]:
    found = set(steps)
    for number in reversed(range(len(reads))):
        found |= reads[number] if number in found else set()
    return found


def _forks(reads: Sequence[set[int]], aside: Collection[int]) -> list[int]:
    """For a side step, the last main step that it depends on, or -1. For a main step, itself."""
    forks: list[int] = []
    for number, earlier in enumerate(reads):
        forks.append(max((forks[read] for read in earlier), default=-1) if number in aside else number)
    return forks


def _with_company(reads: Sequence[set[int]], aside: set[int]) -> set[int]:
    """Those that a main step can run beside. The others would only pay for the handover."""
    main = [number for number in range(len(reads)) if number not in aside]
    joins = [len(reads) if number in aside else number for number in range(len(reads))]
    for number in reversed(range(len(reads))):
        for read in reads[number] & aside:
            joins[read] = min(joins[read], joins[number])
    forks = _forks(reads, aside)
    return {step for step in aside if bisect.bisect_right(main, forks[step]) < bisect.bisect_left(main, joins[step])}


def _waits(steps: Sequence[Step], aside: frozenset[int], needs: Sequence[int]) -> dict[int, int]:
    """`needs` has the last side step that each step reads. A wait stalls the main stream even if that has ended,
    so each one also covers all that has probably ended by then."""
    waits, main_us, ended = {}, 0.0, -1
    side_places, side_us = [-1], [0.0]
    for place, step in enumerate(steps):
        if place in aside:
            side_places.append(place)
            side_us.append(max(side_us[-1], main_us) + _estimated_us(step))
            continue
        if needs[place] > ended:
            main_us = max(main_us, side_us[bisect.bisect_left(side_places, needs[place])])
            waits[place] = ended = side_places[bisect.bisect_right(side_us, main_us) - 1]
        main_us += _estimated_us(step)
    return waits


def _overdue(steps: Sequence[Step], aside: frozenset[int]) -> list[int]:
    """For each step, the last side step that must have ended, so that those since keep little memory in use."""
    pending, due, found = deque[int](), -1, []
    for place in range(len(steps)):
        if place in aside:
            while place - 1 not in aside and sum(steps[each].spec.nbytes for each in pending) > _MOST_EXTRA_BYTES:
                due = pending.popleft()
            pending.append(place)
        found.append(due)
    return found


def _arrange(
    plan: Plan, reads: Sequence[set[int]], side_steps: set[int], placed: Collection[int], is_trailing: bool = False
) -> Schedule:
    """Side steps start as early as they can. Trailing ones stay in place, or all recomputation would come first."""
    forks, call_steps = _forks(reads, set() if is_trailing else side_steps), plan.call_steps
    order = sorted(range(len(reads)), key=lambda number: (forks[number], number))
    place_of = {number: place for place, number in enumerate(order)}
    steps, aside = [call_steps[number] for number in order], frozenset(place_of[number] for number in side_steps)
    needs = [max((place_of[read] for read in reads[number] & side_steps), default=-1) for number in order]
    waits = _waits(steps, aside, list(map(max, needs, _overdue(steps, aside))) if is_trailing else needs)
    awaited, joins = list(waits.values()), [*waits, len(steps) - 1]
    ends = [joins[bisect.bisect_left(awaited, place)] if place in aside else place for place in range(len(steps))]
    results = {buffer for buffer, _ in plan.outputs}
    on_main = {buffer for place, step in enumerate(steps) if place not in aside for buffer in step.buffers}
    private = {buffer for place in aside for buffer in steps[place].outputs} - on_main - results
    shared_dying, own_dying = last_uses(steps, results | private, ends), last_uses(steps, ())
    dying = [[*shared, *private.intersection(own)] for shared, own in zip(shared_dying, own_dying, strict=True)]
    return Schedule(steps, aside, waits, dying, private, *_place(plan, steps, dying, placed, private))


def joint_arena(
    parts: Sequence[tuple[Plan, Schedule]], placed: Collection[int], kept: Collection[int]
) -> tuple[dict[int, int], int]:
    """For parts of one plan that run in turn. A part's results last until it ends, or their last reader does."""
    results = {buffer for plan, _ in parts for buffer, _ in plan.outputs}
    steps: list[Step] = []
    dying: list[list[int]] = []
    for plan, schedule in (part for part in parts if part[1].steps):
        steps += schedule.steps
        last = [*schedule.dying[-1], *(buffer for buffer, _ in plan.outputs), *(schedule.private & results)]
        dying += [*schedule.dying[:-1], last]
    dying[-1] = [*dying[-1], *kept]
    private = {buffer for _, schedule in parts for buffer in schedule.private} - results
    return _place(parts[0][0], steps, dying, placed, private)


def _place(
    plan: Plan, steps: Sequence[Step], dying: Sequence[list[int]], placed: Collection[int], private: set[int]
) -> tuple[dict[int, int], int]:
    offsets, size = plan_arena(steps, dying, plan.buffers, set(placed) - private)
    side_offsets, side_size = plan_arena(steps, dying, plan.buffers, private.intersection(placed))
    return offsets | {buffer: size + offset for buffer, offset in side_offsets.items()}, size + side_size
