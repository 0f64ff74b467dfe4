"""Elementwise kernels that resize or resample channels-first images."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

from compiler.ir.layout import ceil_div
from compiler.kernels.anchors.pointwise import Tiled
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.kernels.writer import Writer
from compiler.lowering import functions as fn
from compiler.lowering.index import along, from_value, unflatten
from compiler.lowering.ops.sampling import GRID_SAMPLE
from compiler.lowering.ops.windows import linear_ratio

_MOST_UNROLLED = 8


class Planes(Tiled):
    """Tiles of pixels (rows) by channels, for resampling into channels-first. Channels share a pixel's coordinates."""

    name = "planes"
    stack = 1
    """How many pixels, one above the other, a lane computes."""

    @cached_property
    def sides(self) -> tuple[list[int], list[int], list[int]]:
        return [0], [dim for dim in self.dims if dim > 1], [1]

    @cached_property
    def is_unrolled(self) -> bool:
        """Unless channels are adjacent, Triton sees no contiguous side in a tile, and may lay a warp across them."""
        images = [node.type for node in self.spec.graph.inputs if node.shape[:2] == self.shape[:2]]
        return not images or max(images, key=lambda image: image.extent).strides[1] != 1

    def space(self) -> Space | None:
        resamples = [node for node in self.windows if "upsample" in node.op or node.op == GRID_SAMPLE]
        if not any(map(self.runs_along_pixels, resamples)) or self.shape[1] < 2:
            return None
        _, height, width = map(self._count, self.sides)
        columns = powers_of_two(2, _MOST_UNROLLED if self.is_unrolled else 64, width)
        return {"rows": powers_of_two(32, 1024, height), "columns": columns, "warps": (1, 2, 4, 8)}

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space, (planes, height, width) = self.space(), map(self._count, self.sides)
        assert space is not None
        best_rows, best_columns = (256, 4) if self.is_unrolled else (64, 32)
        for rows in space["rows"]:
            for columns in space["columns"]:
                programs = planes * ceil_div(height, rows) * ceil_div(width, columns)
                waste = programs * rows * columns / math.prod(self.shape)
                idle = max(0.0, math.log2(2 * self.device.processors / programs))
                distance = abs(math.log2(rows / best_rows)) + abs(math.log2(columns / best_columns)) + 2 * idle
                cost = (LAUNCH_US + self.memory_us) * 0.75 * (1 + 0.04 * distance + 0.05 * (waste - 1))
                warps = rows // 64 if self.is_unrolled else rows * columns // 256
                yield cost, {"rows": rows, "columns": columns, "warps": max(1, min(4, warps))}

    def write(self, knobs: Knobs) -> list[KernelSource]:
        if not self.is_unrolled:
            return super().write(knobs)
        writer, rows, columns = Writer(self.spec, self.device), knobs["rows"], knobs["columns"]
        planes, height, width = map(self._count, self.sides)
        height //= self.stack
        down, across = ceil_div(height, rows), ceil_div(width, columns)
        plane = writer.scalar_axis("plane", planes, f"program // {down * across}")
        group = writer.scalar_axis("group", across, f"program // {down} % {across}")
        row = writer.block_axis("row", height, rows, f"program % {down} * {rows}")
        stacks = (*self.shape[:2], self.shape[2] // self.stack, *self.shape[3:])
        top, *rest = unflatten(along(row), stacks, self.sides[1])[2:]
        stores = []
        for channel in (along(group) * columns + step for step in range(min(columns, width))):
            if channel.high >= width:  # Past the end, the last channel is stored again.
                channel = from_value(fn.minimum(channel.value(), width - 1), width)
            for step in range(self.stack):
                writer.place(dict.fromkeys(self.spec.anchors, (along(plane), channel, top * self.stack + step, *rest)))
                stores += [output.stored() for output in writer.outputs()]
        writer.pdl_wait()
        writer.pdl_trigger()
        writer.emit_loads(stores)
        for store in stores:
            writer.emit(store)
        return [writer.finish(planes * down * across, knobs["warps"])]


class Stacks(Planes):
    """For a linear resize by a power of two, whose gathers bound it. Four pixels of a column share most of theirs."""

    name = "stacks"
    stack = 4

    def space(self) -> Space | None:
        if len(self.shape) < 4 or self.shape[2] % self.stack or not self.is_unrolled or not super().space():
            return None
        if not any(self.runs_along_pixels(node) and linear_ratio(node, 2) for node in self.windows):
            return None
        rows = powers_of_two(32, 1024, self._count(self.sides[1]) // self.stack)
        return {"rows": rows, "columns": (1, 2), "warps": (1, 2, 4, 8)}

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space = self.space()
        assert space is not None
        for rows, columns in itertools.product(space["rows"], space["columns"]):
            programs = math.prod(self.shape) / (rows * columns * self.stack)
            idle = max(0.0, math.log2(2 * self.device.processors / programs))
            distance = abs(math.log2(rows / 256)) + 2 - columns + 2 * idle
            cost = (LAUNCH_US + self.memory_us) * 0.7 * (1 + 0.04 * distance)
            yield cost, {"rows": rows, "columns": columns, "warps": max(1, min(4, rows // 64))}
