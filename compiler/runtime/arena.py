"""Gives buffers places in one block of memory, reusing those of buffers that are no longer read."""

from collections.abc import Collection, Sequence

from compiler.graph import TensorType
from compiler.plan import Step

_GRAIN = 512  # Bytes, as torch's allocator aligns them.


def last_uses(steps: Sequence[Step], kept: Collection[int]) -> list[list[int]]:
    """For each step, the buffers that nothing needs after it."""
    last = {}
    for number, step in enumerate(steps):
        for buffer in (*(slot.buffer for slot in step.inputs), *step.outputs):
            last[buffer] = number
    dying: list[list[int]] = [[] for _ in steps]
    for buffer, number in last.items():
        if buffer not in kept:
            dying[number].append(buffer)
    return dying


def plan_arena(
    steps: Sequence[Step], dying: Sequence[list[int]], buffers: Sequence[TensorType], placed: Collection[int]
) -> tuple[dict[int, int], int]:
    """The offset of each buffer in `placed`, and the bytes that all need."""
    born = {buffer: number for number, step in enumerate(steps) for buffer in step.outputs if buffer in placed}
    dead = {buffer: number for number, group in enumerate(dying) for buffer in group}
    size = {buffer: -(-buffers[buffer].nbytes // _GRAIN) * _GRAIN for buffer in born}
    alive: list[list[tuple[int, int]]] = [[] for _ in steps]
    offsets = {}
    for buffer in sorted(born, key=lambda buffer: -size[buffer]):  # The largest first leaves the fewest gaps.
        life = alive[born[buffer] : dead[buffer] + 1]
        offset = 0
        for start, end in sorted({span for spans in life for span in spans}):
            if offset + size[buffer] <= start:
                break
            offset = max(offset, end)
        offsets[buffer] = offset
        for spans in life:
            spans.append((offset, offset + size[buffer]))
    return offsets, max((offset + size[buffer] for buffer, offset in offsets.items()), default=0)
