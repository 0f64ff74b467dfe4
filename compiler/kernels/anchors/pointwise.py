"""Elementwise kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

from compiler.ir.graph import Node
from compiler.ir.layout import ALIGNMENT, ceil_div, memory_order, next_power_of_two, size_along
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.kernels.writer import COLUMN, ROW, Writer
from compiler.lowering.index import Position, along, unflatten
from compiler.lowering.ops.maps import resizes_unevenly
from compiler.lowering.ops.table import kind_of

_MOST_PER_THREAD = 64


class _Pointwise(Variant):
    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.anchors[0].shape

    @cached_property
    def dims(self) -> list[int]:
        """The dimensions that have more than one element, outermost first."""
        return [dim for dim in self.spec.order if self.shape[dim] > 1]

    @cached_property
    def per_thread(self) -> int:
        """Enough for one 16-byte access to the narrowest tensor."""
        tensors = [*(node.type for node in self.spec.graph.inputs), *self.spec.outputs]
        return min(8, ALIGNMENT // min(tensor.dtype.itemsize for tensor in tensors))

    @cached_property
    def windows(self) -> list[Node]:
        """The ops that compute where in an image they read."""
        return [node for node in self.spec.graph.nodes if kind_of(node) == "window" or resizes_unevenly(node)]

    def runs_along_pixels(self, node: Node) -> bool:
        """Whether neighbours in memory are pixels of one of this image's channels."""
        return node.shape == self.shape and len(self.shape) > 2 and max(self.dims[-1:], default=0) > 1

    def finish(self, writer: Writer, position: Position, programs: int, warps: int) -> list[KernelSource]:
        writer.pdl_wait()
        writer.pdl_trigger()
        writer.place(dict.fromkeys(self.spec.anchors, position))
        writer.store_outputs()
        return [writer.finish(programs, warps)]


class Flat(_Pointwise):
    """Walks the elements in the order of memory."""

    name = "flat"

    def space(self) -> Space:
        return {"block": powers_of_two(64, 4096, math.prod(self.shape)), "warps": (1, 2, 4, 8)}

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        elements = math.prod(self.shape)
        # Wide loads where there is work for every SM, and more programs where there is not.
        # A window's loads along pixels are scalar, and coalesce only if a thread has few neighbours.
        per_thread = 2 if any(map(self.runs_along_pixels, self.windows)) else self.per_thread
        ideal = max(256, min(128 * per_thread, next_power_of_two(elements // (2 * self.device.processors))))
        counts = per_thread, per_thread // 2 or 1
        for block in self.space()["block"]:
            for warps in {max(1, min(8, block // (32 * count))) for count in counts}:
                distance = abs(math.log2(block / ideal)) + 0.4 * abs(math.log2(block / (32 * warps * per_thread)))
                yield (LAUNCH_US + self.memory_us) * (1 + 0.05 * distance), {"block": block, "warps": warps}

    def objection(self, knobs: Knobs) -> str | None:
        return self.tile_objection(knobs["block"], knobs["warps"], _MOST_PER_THREAD)

    def write(self, knobs: Knobs) -> list[KernelSource]:
        writer, elements, block = Writer(self.spec, self.device), math.prod(self.shape), knobs["block"]
        element = writer.block_axis("element", elements, block, f"program * {block}")
        position = unflatten(along(element), self.shape, self.dims)
        return self.finish(writer, position, ceil_div(elements, block), knobs["warps"])


class Tiled(_Pointwise):
    """Walks two-dimensional tiles, which suits transposes and operands that vary along one side only."""

    name = "tiled"

    @cached_property
    def crosswise(self) -> int | None:
        """A dimension other than our innermost that is innermost in some operand of full size."""
        for tensor in (*(node.type for node in self.spec.graph.inputs), *self.spec.outputs):
            if tensor.shape == self.shape and 0 not in tensor.strides:
                innermost = [dim for dim in memory_order(tensor.strides) if dim in self.dims][-1]
                if innermost != self.dims[-1]:
                    return innermost
        return None

    @cached_property
    def sides(self) -> tuple[list[int], list[int], list[int]]:
        """The dimensions that a program holds fixed, and those along its rows and its columns."""
        *rest, last = self.dims
        if self.crosswise is not None:
            cut = rest.index(self.crosswise) + 1
            return [], rest[:cut], [*rest[cut:], last]
        # With the batch fixed, statistics of each sample and channel are loaded once a column.
        fixed = rest[:1] if self._count(rest[1:]) >= 256 else []
        return fixed, rest[len(fixed) :], [last]

    def _count(self, dims: list[int]) -> int:
        return size_along(self.shape, dims)

    def space(self) -> Space | None:
        if len(self.dims) < 2 or math.prod(self.shape) < 4096:
            return None
        _, rows, columns = map(self._count, self.sides)
        return {"rows": powers_of_two(2, 256, rows), "columns": powers_of_two(4, 512, columns), "warps": (2, 4, 8)}

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space = self.space()
        assert space is not None
        planes, height, width = map(self._count, self.sides)
        norms = [node for node in self.spec.graph.nodes if node.op == "nbtune.normalize"]
        has_column_work = not all(map(self.runs_along_pixels, [*self.windows, *norms]))
        pixels = height if self.dims[0] == 0 else planes * height  # In a batch of one, the planes are image rows.
        preferred = self.crosswise is not None or (has_column_work and width >= 32 and pixels >= 2048)
        ideal = 128 * self.per_thread * (1 if self.windows or height * width < 1 << 19 else 4)
        for rows in space["rows"]:
            for columns in space["columns"]:
                waste = ceil_div(height, rows) * rows * ceil_div(width, columns) * columns / (height * width)
                distance = abs(math.log2(rows * columns / ideal)) + 0.5 * abs(math.log2(columns / 64))
                cost = (LAUNCH_US + self.memory_us) * (1 + 0.02 * distance + 0.2 * (waste - 1))
                warps = 2 if rows * columns < 512 else 4 if rows * columns <= 4096 else 8
                if distance <= 3:
                    yield cost * (0.8 if preferred else 1.07), {"rows": rows, "columns": columns, "warps": warps}

    def objection(self, knobs: Knobs) -> str | None:
        return self.tile_objection(knobs["rows"] * knobs["columns"], knobs["warps"], _MOST_PER_THREAD)

    def write(self, knobs: Knobs) -> list[KernelSource]:
        writer = Writer(self.spec, self.device)
        planes, height, width = map(self._count, self.sides)
        down, across = ceil_div(height, knobs["rows"]), ceil_div(width, knobs["columns"])
        axes = (
            writer.scalar_axis("plane", planes, f"program // {down * across}"),
            writer.block_axis("row", height, knobs["rows"], f"program // {across} % {down} * {knobs['rows']}", COLUMN),
            writer.block_axis("column", width, knobs["columns"], f"program % {across} * {knobs['columns']}", ROW),
        )
        parts = [unflatten(along(axis), self.shape, dims) for axis, dims in zip(axes, self.sides, strict=True)]
        position = tuple(plane + row + column for plane, row, column in zip(*parts, strict=True))
        return self.finish(writer, position, planes * down * across, knobs["warps"])
