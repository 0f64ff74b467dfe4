"""Gives buffers places in one block of memory, reusing those of buffers that are no longer read."""

from collections.abc import Collection, Sequence

import numpy as np

from compiler.fusion.plan import Step
from compiler.ir.graph import TensorType
from compiler.ir.layout import round_up

_GRAIN = 512  # Bytes, as torch's allocator aligns them.


def padded_bytes(tensor: TensorType) -> int:
    return round_up(tensor.nbytes, _GRAIN)


def last_uses(steps: Sequence[Step], kept: Collection[int], ends: Sequence[int] | None = None) -> list[list[int]]:
    """For each step, the buffers that nothing needs after it. A step may still be running until its `ends`."""
    last: dict[int, int] = {}
    for step, end in zip(steps, ends or range(len(steps)), strict=True):
        for buffer in step.buffers:
            last[buffer] = max(last.get(buffer, 0), end)
    dying: list[list[int]] = [[] for _ in steps]
    for buffer, number in last.items():
        if buffer not in kept:
            dying[number].append(buffer)
    return dying


def plan_arena(
    steps: Sequence[Step], dying: Sequence[list[int]], buffers: Sequence[TensorType], placed: Collection[int]
) -> tuple[dict[int, int], int]:
    """The offset of each buffer in `placed`, and the bytes that all need."""
    births: dict[int, int] = {}
    for number, step in enumerate(steps):
        births |= {buffer: number for buffer in step.outputs if buffer in placed and buffer not in births}
    deaths = {buffer: number for number, group in enumerate(dying) for buffer in group}
    order = sorted(births, key=lambda buffer: -buffers[buffer].nbytes)  # The largest first leaves the fewest gaps.
    born, dead = (np.array([when[buffer] for buffer in order], np.int64) for when in (births, deaths))
    sizes = np.array([padded_bytes(buffers[buffer]) for buffer in order], np.int64)
    offsets = np.zeros_like(sizes)
    for new, size in enumerate(sizes):
        others = np.flatnonzero((born[:new] <= dead[new]) & (dead[:new] >= born[new]))
        others = others[np.argsort(offsets[others])]
        free_from = np.maximum.accumulate(np.append(0, offsets[others] + sizes[others]))
        fits = np.append(offsets[others] - free_from[:-1] >= size, True)
        offsets[new] = free_from[fits.argmax()]
    return dict(zip(order, offsets.tolist(), strict=True)), int((offsets + sizes).max(initial=0))
