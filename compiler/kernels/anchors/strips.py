"""Depthwise convolution by strips of neighbouring pixels, which share their taps' loads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import SECTOR, ceil_div
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.kernels.writer import COLUMN, ROW, Writer
from compiler.lowering import functions as fn
from compiler.lowering.index import ZERO, Index, Position, along, from_value, unflatten
from compiler.lowering.memory import holds, needed
from compiler.lowering.ops.windows import DEPTHWISE, tap_guards
from compiler.lowering.value import HALVES, Axis, Value, variable, where

_LONGEST = 8
_MOST_UNROLLED = 9  # Taps. The rows of a larger filter are a loop, which builds many times sooner.
_MOST_TOTALS = 64  # In one thread's registers.
_WIDEST = 64  # Columns. One for every thread was several times slower.
_THREADS = 512  # What keeps one SM busy.


class Strips(Variant):
    """A tile's rows are strips along the last dimension, and its columns are channels."""

    name = "strips"

    @cached_property
    def anchor(self) -> Node:
        return self.spec.anchors[0]

    def strip_shape(self, strip: int) -> tuple[int, ...]:
        batch, _, *planes, width = self.anchor.shape
        return batch, 1, *planes, ceil_div(width, strip)

    def space(self) -> Space | None:
        anchor = self.anchor
        if anchor.op != DEPTHWISE or anchor.dtype == torch.float64 or anchor.shape[-1] < 2:
            return None
        if [dim for dim in self.spec.order if anchor.shape[dim] > 1][-1] != 1:
            return None
        return {
            "strip": tuple(range(2, min(_LONGEST, anchor.shape[-1]) + 1)),
            "rows": powers_of_two(1, 64),
            "columns": powers_of_two(8, 256, anchor.shape[1]),
            "warps": (2, 4, 8),
        }

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space, channels = self.space(), self.anchor.shape[1]
        assert space is not None
        taps, stride = self.anchor.args["weight"].shape[-1], self.anchor.args["stride"][-1]
        for strip in space["strip"]:
            strips = math.prod(self.strip_shape(strip))
            work = 1 + ((strip - 1) * stride + 2 * taps) / (strip * taps)  # Each load is widened too.
            for columns in (each for each in space["columns"] if each <= _WIDEST):
                for per_thread in (2, 4, 8):
                    rows = 128 * per_thread // columns
                    if rows not in space["rows"]:
                        continue
                    threads = 128 * ceil_div(strips, rows) * ceil_div(channels, columns)
                    waste = threads * per_thread * strip / self.anchor.type.numel
                    idle = max(0.0, math.log2(_THREADS * self.device.processors / threads))
                    narrow = abs(math.log2(per_thread / 4)) + abs(math.log2(columns / 64)) / 4
                    cost = (LAUNCH_US + self.memory_us) * 0.3 * work * waste * (1 + 0.15 * idle + 0.1 * narrow)
                    cost *= 2 if columns * self.anchor.dtype.itemsize < SECTOR else 1
                    yield cost, {"strip": strip, "rows": rows, "columns": columns, "warps": 4}

    def objection(self, knobs: Knobs) -> str | None:
        per_thread = knobs["rows"] * knobs["columns"] / (32 * knobs["warps"])
        if per_thread * knobs["strip"] > _MOST_TOTALS:
            return "the accumulators would not fit in registers"
        return "most threads would be idle" if per_thread < 1 else None

    def write(self, knobs: Knobs) -> list[KernelSource]:
        writer, anchor = Writer(self.spec, self.device), self.anchor
        strip, rows, columns = knobs["strip"], knobs["rows"], knobs["columns"]
        shape, (channels, width) = self.strip_shape(strip), (anchor.shape[1], anchor.shape[-1])
        across = ceil_div(channels, columns)
        row = writer.block_axis("row", math.prod(shape), rows, f"program // {across} * {rows}", COLUMN)
        column = writer.block_axis("column", channels, columns, f"program % {across} * {columns}", ROW)
        batch, _, *planes, number = unflatten(along(row), shape)
        start = number * strip
        if width % strip:  # The last strip overlaps the one before, and stores some of its values again.
            start = from_value(fn.minimum(start.value(), width - strip), width - strip + 1)
        positions = [(batch, along(column), *planes, start + step) for step in range(strip)]
        writer.pdl_wait()
        for step in range(strip):
            writer.line(f"total{step} = tl.zeros(({rows}, {columns}), tl.float32)")
        self._accumulate(writer, positions)
        writer.pdl_trigger()
        for step, position in enumerate(positions):
            total = variable(f"total{step}", torch.float32, [row, column], is_half=anchor.dtype in HALVES)
            if bias := anchor.args["bias"]:
                total += writer.evaluator.value(bias, position[1:2])
            writer.place({anchor: position}, {anchor: total})
            writer.store_outputs()
        return [writer.finish(ceil_div(row.size, rows) * across, knobs["warps"])]

    def _accumulate(self, writer: Writer, positions: list[Position]) -> None:
        weight = self.anchor.args["weight"]
        *outer, taps = window = weight.shape[2:]
        count = math.prod(outer)
        is_loop = count > 1 and math.prod(window) > _MOST_UNROLLED
        lines = [along(Axis("line", count, is_block=False))] if is_loop else [ZERO + line for line in range(count)]
        with writer.block(f"for line in range({count}):") if is_loop else nullcontext():
            for line in lines:
                for tap in ((*unflatten(line, outer), ZERO + last) for last in range(taps)):
                    factor = writer.evaluator.value(weight, (positions[0][1], ZERO, *tap))
                    for step, position in enumerate(positions):
                        if (pixel := self._pixel(writer, position, tap)) is not None:
                            writer.line(f"total{step} += {writer.emit(pixel)} * {writer.emit(factor)}")

    def _pixel(self, writer: Writer, position: Position, tap: tuple[Index, ...]) -> Value | None:
        """The input that a tap reads for this output position, or None if that is always padding."""
        source, guards = self.anchor.source, tap_guards(self.anchor, position[2:], tap)
        if any(guard.never_holds for guard in guards):
            return None
        channel = position[1] // (self.anchor.shape[1] // source.shape[1])
        tapped = (position[0], channel, *(guard.index for guard in guards))
        value = writer.evaluator.value(source, tapped, needed(guards))
        inside = holds(guards)
        return value if inside is None or source.op == "input" else where(inside, value, 0)  # A load gives zeros.
