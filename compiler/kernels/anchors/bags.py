"""Embedding bags: the sum, mean or maximum of a table's rows, over runs of indices whose lengths are data."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from compiler.ir.layout import ceil_div, next_power_of_two
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.kernels.writer import COLUMN, ROW, Writer
from compiler.lowering import functions as fn
from compiler.lowering.evaluator import Site
from compiler.lowering.index import Index, along, from_value
from compiler.lowering.memory import Guard, statement
from compiler.lowering.value import HALVES, TRITON_TYPES, Axis, Value, constant, counter, typed, variable, where

_MEAN, _MAX = 1, 2
_MOST_PER_THREAD = 32


class Bags(Variant):
    """A program takes `columns` of one bag, and reads `entries` rows of the table at a time."""

    name = "bags"

    @property
    def entries(self) -> int:
        return int(self.spec.anchors[0].args["indices"].type.numel)

    def space(self) -> Space:
        columns = powers_of_two(8, 512, self.spec.anchors[0].shape[1])
        return {"entries": powers_of_two(1, 128, self.entries), "columns": columns, "warps": (1, 2, 4, 8)}

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space, (bags, width) = self.space(), self.spec.anchors[0].shape
        usual = next_power_of_two(ceil_div(self.entries, bags))
        for entries in space["entries"]:
            for columns in space["columns"]:
                idle = max(0.0, math.log2(self.device.processors / (bags * ceil_div(width, columns))))
                misfit = abs(math.log2(entries / usual)) + 1.5 * abs(math.log2(columns / min(width, 128))) + idle
                knobs = {"entries": entries, "columns": columns, "warps": max(1, min(8, entries * columns // 512))}
                yield (LAUNCH_US + self.memory_us) * (1 + 0.04 * misfit), knobs

    def objection(self, knobs: Knobs) -> str | None:
        return self.tile_objection(knobs["entries"] * knobs["columns"], knobs["warps"], _MOST_PER_THREAD)

    def write(self, knobs: Knobs) -> list[KernelSource]:
        writer, [node] = Writer(self.spec, self.device), self.spec.anchors
        (bags, width), args, wide = node.shape, node.args, torch.promote_types(node.dtype, torch.float32)
        across, tile = ceil_div(width, knobs["columns"]), f"({knobs['entries']}, {knobs['columns']})"
        bag = writer.scalar_axis("bag", bags, f"program // {across}")
        column = writer.block_axis("column", width, knobs["columns"], f"program % {across} * {knobs['columns']}", ROW)
        writer.pdl_wait()
        writer.pdl_trigger()
        start, stop = self._bounds(writer, bag)
        # Each partial result, with how it is combined and where it starts.
        partials = {"total": ("max", constant(-math.inf, wide)) if args["mode"] == _MAX else ("sum", constant(0, wide))}
        if args["mode"]:
            partials["count"] = ("sum", constant(0, torch.int32))
        if args["mode"] == _MAX:
            partials |= dict.fromkeys(("first", "first_nan"), ("min", constant(self.entries, self.spec.index_type)))
        for name, (_, identity) in partials.items():
            writer.line(f"{name} = tl.zeros({tile}, tl.{TRITON_TYPES[identity.dtype]}) + {writer.emit(identity)}")
        with writer.block(f"for step in range({writer.emit(start)}, {writer.emit(stop)}, {knobs['entries']}):"):
            entry = writer.block_axis("entry", self.entries, knobs["entries"], "step", COLUMN)
            for name, (term, counts) in self._terms(writer, entry, along(column), stop).items():
                if name in partials:
                    kind, text = partials[name][0], writer.emit(where(counts, term, partials[name][1]))
                    writer.line(f"{name} += {text}" if kind == "sum" else f"{name} = tl.{kind}imum({name}, {text})")
        for name, (kind, _) in partials.items():
            writer.line(f"bag_{name} = tl.{kind}({name}, 0, keep_dims=True)")
        total = variable("bag_total", wide, [column], is_half=node.dtype in HALVES)
        count, first, first_nan = (
            variable(f"bag_{name}", torch.int32, [column]) for name in ("count", "first", "first_nan")
        )
        if args["mode"] == _MEAN:
            total /= fn.maximum(count, 1).to(wide)
        elif args["mode"] == _MAX:  # Eager skips a NaN, unless it comes first in its bag.
            total = where(count > 0, where(first.equals(first_nan), math.nan, total), 0)
        writer.place({node: (along(bag), along(column))}, {node: total})
        writer.store_outputs()
        return [writer.finish(bags * across, knobs["warps"])]

    def _bounds(self, writer: Writer, bag: Axis) -> tuple[Value, Value]:
        """As on a GPU in eager, the first bag starts at 0 and the last takes all that is left."""
        offsets, bounds = self.spec.anchors[0].args["offsets"], []
        for side, default in enumerate((0, self.entries)):
            guard, bound = Guard(along(bag) + side - 1, bag.size - 1), constant(default, torch.int64)
            if bag.size > 1:
                offset = writer.evaluator.value(offsets, (guard.index + 1,), (guard,)).to(torch.int64)
                bound = where(guard.conditions()[0], offset, bound)
            bounds.append(typed(bound))
        start, stop = bounds
        is_valid = (start >= 0) & (start <= stop) & (stop <= self.entries)
        writer.emit(statement('tl.device_assert({0}, "offsets out of range")', is_valid))
        return where(is_valid, start, 0).to(self.spec.index_type), where(is_valid, stop, 0).to(self.spec.index_type)

    def _terms(self, writer: Writer, entry: Axis, column: Index, stop: Value) -> dict[str, tuple[Value, Value]]:
        """What one step adds to each partial result, and where it does."""
        [node] = self.spec.anchors
        args, place = node.args, counter(entry)
        counts = place < stop
        site = Site(writer.evaluator, node, (), (Guard(from_value(counts.to(torch.int32), 2) - 1, 1),))
        row = site.lookup(args["indices"], (along(entry),), node.source.shape[0])
        value = site.checked(site.read(node.source, (row, column)))
        if args["padding_idx"] >= 0:
            counts &= row.value().differs(args["padding_idx"])
        if args["per_sample_weights"]:
            value *= site.read(args["per_sample_weights"], (along(entry),))
        return {
            "total": (value, counts & value.equals(value) if args["mode"] == _MAX else counts),
            "count": (constant(1, torch.int32), counts),
            "first": (place, counts),
            "first_nan": (place, counts & fn.is_nan(value)),
        }
