"""The gradient of a depthwise convolution's filters. As in `strips`, neighbouring pixels share their taps' loads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import ceil_div, next_power_of_two
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource, Parameter
from compiler.kernels.writer import COLUMN, ROW, Writer
from compiler.lowering.index import ZERO, along, unflatten, weighted_sum
from compiler.lowering.memory import Guard, load, mask_for, needed, store
from compiler.lowering.ops.windows import tap_guards
from compiler.lowering.value import Axis, variable, where

_LONGEST = 8
_MOST_LIVE = 160  # In one thread's registers.
_MOST_PARTS = 256


class FilterGradient(Variant):
    """A program sums one row of the filter over one of the `parts` of all strips. A second kernel adds those up."""

    name = "filter_strips"

    @cached_property
    def operands(self) -> tuple[Node, Node, Node]:
        """The result's gradient, the images and the filters."""
        args = self.spec.anchors[0].args
        return args["grad_output"], args["input"], args["weight"]

    def strip_shape(self, strip: int) -> tuple[int, ...]:
        batch, _, *planes, width = self.operands[0].shape
        return batch, *planes, ceil_div(width, strip)

    def space(self) -> Space:
        gradient = self.operands[0]
        return {
            "strip": tuple(range(1, min(_LONGEST, gradient.shape[-1]) + 1)),
            "rows": powers_of_two(1, 64),
            "columns": powers_of_two(8, 128, gradient.shape[1]),
            "parts": powers_of_two(1, _MOST_PARTS),
            "warps": (2, 4, 8),
        }

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space, (channels, _, *lines, taps) = self.space(), self.operands[2].shape
        for strip in space["strip"]:
            strips = math.prod(self.strip_shape(strip))
            for columns in space["columns"][-3:]:
                for per_thread in (2, 4):
                    rows, across = min(64, 128 * per_thread // columns), ceil_div(channels, columns)
                    wanted = 8 * self.device.processors // (across * math.prod(lines))
                    parts = min(next_power_of_two(min(wanted, ceil_div(strips, 4 * rows))), _MOST_PARTS)
                    waste = strips * strip * across * columns / self.operands[0].type.numel
                    work = 1 + 2 * (2 * strip + taps - 1) / (strip * taps)
                    cost = 2 * LAUNCH_US + self.memory_us * work * waste * (1 + 2 / columns + 0.1 / per_thread)
                    yield cost, {"strip": strip, "rows": rows, "columns": columns, "parts": parts, "warps": 4}

    def objection(self, knobs: Knobs) -> str | None:
        per_thread = knobs["rows"] * knobs["columns"] / (32 * knobs["warps"])
        if per_thread * 2 * (self.operands[2].shape[-1] + knobs["strip"]) > _MOST_LIVE:
            return "the accumulators would not fit in registers"
        is_idle = per_thread < 1 or (knobs["parts"] - 1) * knobs["rows"] >= math.prod(self.strip_shape(knobs["strip"]))
        return "most threads would be idle" if is_idle else None

    def write(self, knobs: Knobs) -> list[KernelSource]:
        writers = Writer(self.spec, self.device), Writer(self.spec, self.device)
        for writer in writers:
            size = knobs["parts"] * self.operands[2].type.numel
            writer.parameters["sums"] = Parameter("sums", "scratch", size, torch.float32)
            writer.pdl_wait()
        return [self._sum_parts(writers[0], knobs), self._add_up(writers[1], knobs["parts"])]

    def _sum_parts(self, writer: Writer, knobs: Knobs) -> KernelSource:
        (gradient, images, filters), [anchor] = self.operands, self.spec.anchors
        strip, rows, columns, parts = (knobs[name] for name in ("strip", "rows", "columns", "parts"))
        (channels, _, *outer, taps), shape = filters.shape, self.strip_shape(strip)
        # The filter's rows are innermost, so that programs which read the same pixels run together.
        grid = parts, ceil_div(channels, columns), math.prod(outer)
        part, block, line = unflatten(along(Axis("program", math.prod(grid), is_block=False)), grid)
        column = writer.block_axis("column", channels, columns, f"{writer.emit(block.value())} * {columns}", ROW)
        for tap in range(taps):
            writer.line(f"total{tap} = tl.zeros(({rows}, {columns}), tl.float32)")
        with writer.block(
            f"for step in range({writer.emit(part.value())}, {ceil_div(math.prod(shape), rows)}, {parts}):"
        ):
            row = writer.block_axis("row", math.prod(shape), rows, f"step * {rows}", COLUMN)
            batch, *planes, number = unflatten(along(row), shape)
            for place in range(strip):
                pixel, inside = (*planes, number * strip + place), Guard(number * strip + place, gradient.shape[-1])
                slope = writer.evaluator.value(gradient, (batch, along(column), *pixel), needed([inside]))
                if row not in slope.axes and (mask := mask_for((), frozenset([row]))):
                    slope = where(mask, slope, 0)
                for tap in range(taps):
                    guards = tap_guards(anchor, pixel, (*unflatten(line, outer), ZERO + tap))
                    if not any(guard.never_holds for guard in guards):
                        position = batch, along(column), *(guard.index for guard in guards)
                        seen = writer.evaluator.value(images, position, needed(guards))
                        writer.line(f"total{tap} += {writer.emit(slope)} * {writer.emit(seen)}")
        writer.pdl_trigger()
        for tap in range(taps):
            writer.line(f"sum{tap} = tl.sum(total{tap}, 0, keep_dims=True)")
            offset = ((part * grid[2] + line) * taps + tap) * channels + along(column)
            writer.emit(store("sums", torch.float32, offset, variable(f"sum{tap}", torch.float32, [column])))
        return writer.finish(math.prod(grid), knobs["warps"])

    def _add_up(self, writer: Writer, parts: int) -> KernelSource:
        [output], block = self.spec.outputs, 32
        part = writer.block_axis("part", parts, parts, None, COLUMN)
        element = writer.block_axis("element", output.numel, block, f"program * {block}", ROW)
        sums = load("sums", torch.float32, along(part) * output.numel + along(element), cover=[part, element])
        writer.line(f"total = tl.sum({writer.emit(sums)}, 0, keep_dims=True)")
        *tap, channel = unflatten(along(element), (*output.shape[2:], output.shape[0]))
        offset = weighted_sum((channel, ZERO, *tap), output.strides)
        writer.pdl_trigger()
        writer.emit(store("out0", output.dtype, offset, variable("total", torch.float32, [element])))
        return writer.finish(ceil_div(output.numel, block), 4)
