"""Kernels that reduce rows: sums, norms, softmax, and any number of them over the same rows."""

from __future__ import annotations

import math
from collections.abc import Iterator

from compiler.ir.layout import SECTOR, ceil_div, next_power_of_two
from compiler.ir.sort_ops import LEADERS, RANKS
from compiler.kernels.anchors.row_passes import RowPasses
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.kernels.writer import COLUMN, Writer
from compiler.lowering.epilogue_index import propagate
from compiler.lowering.index import along, unflatten
from compiler.lowering.ops.reductions import LONGEST_TILE, Row
from compiler.lowering.ops.table import LOWERINGS, kind_of, row_dims
from compiler.lowering.value import Axis

_MOST_PER_THREAD = 128
_FULL_WARP = 32 * _MOST_PER_THREAD  # Of 16-bit elements.
_LONG_ROW = 256
_RANKED_TOGETHER = 8  # They share one read of the row that they are compared with.


class Rows(Variant):
    """A program takes `rows` rows. If `columns` covers a row it is read once, and otherwise once a pass."""

    name = "rows"

    def space(self) -> Space:
        rows, length = self.spec.sizes["rows"], self.spec.sizes["length"]
        columns = powers_of_two(min(32, next_power_of_two(length)), LONGEST_TILE, length)
        if any(LOWERINGS[anchor.op].needs_whole_row for anchor in self.spec.anchors):
            columns = columns[-1:]
        return {"rows": powers_of_two(1, 256, rows), "columns": columns, "warps": (1, 2, 4, 8, 16)}

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        count, length, space = self.spec.sizes["rows"], self.spec.sizes["length"], self.space()
        shape = self.spec.anchors[-1].source.shape
        innermost = [dim for dim in self.spec.order if shape[dim] > 1][-1:]
        rows_are_adjacent = bool(innermost) and innermost[0] not in row_dims(self.spec.anchors[-1])
        # Adjacent rows are read 32 at a time, or one sector's worth where they are long and too few for every SM.
        is_scarce = length >= _LONG_ROW and count < 32 * self.device.processors
        largest = max((node.type for node in self.spec.graph.inputs), key=lambda tensor: tensor.extent, default=None)
        together = min(count, SECTOR // largest.dtype.itemsize if largest and is_scarce else 32)
        selects, ranks = (any(anchor.op == op for anchor in self.spec.anchors) for op in (LEADERS, RANKS))
        # Only more programs can hide a selection's long chain of steps. Ranks spill from a larger tile.
        best_tile = 512 if selects else 2048 if ranks else 4096
        for rows in space["rows"]:
            for columns in space["columns"]:
                tile, programs = rows * columns, ceil_div(count, rows)
                idle = max(0.0, math.log2(self.device.processors / programs))
                misfit = 0.5 * abs(math.log2(tile / best_tile)) + idle * (0.3 if rows_are_adjacent else 1)
                misfit += 0 if columns >= length else 0.5 if ranks else 3
                misfit += max(0.0, math.log2(_RANKED_TOGETHER / rows)) if ranks else 0
                misfit += 1.5 * max(0.0, math.log2(together / rows)) if rows_are_adjacent else 0
                ideal = min(16, max(1, tile // 256 if tile <= 1024 else 4 if tile <= 4096 else tile // 1024))
                ideal = min(16, rows, ceil_div(tile, 128)) if selects else ideal  # Within a warp it needs no barrier.
                if rows_are_adjacent and columns >= length and programs >= 2 * self.device.processors:
                    ideal = min(ideal, self._fewest_warps(tile))
                for warps in {ideal, min(16, ideal * 2), max(1, ideal // 2)}:
                    cost = (LAUNCH_US + self.memory_us) * (1 + 0.04 * (misfit + 0.8 * (warps != ideal)))
                    yield cost, {"rows": rows, "columns": columns, "warps": warps}

    def _fewest_warps(self, tile: int) -> int:
        """Across adjacent rows each sum is shuffled between threads, so a thread should hold all that it can."""
        numel = self.spec.anchors[-1].source.type.numel
        if any(each.numel == numel for each in self.spec.outputs) or tile < _FULL_WARP:
            return 16
        loaded = sum(node.dtype.itemsize for node in self.spec.graph.inputs if 2 * node.type.numel > numel)
        return next_power_of_two(tile * max(loaded, 2) // (2 * _FULL_WARP) + 1) // 2

    def objection(self, knobs: Knobs) -> str | None:
        return self.tile_objection(knobs["rows"] * knobs["columns"], knobs["warps"], _MOST_PER_THREAD)

    def write(self, knobs: Knobs) -> list[KernelSource]:
        spec, writer = self.spec, Writer(self.spec, self.device)
        count, length = spec.sizes["rows"], spec.sizes["length"]
        shape, dims = spec.anchors[-1].source.shape, row_dims(self.spec.anchors[-1])
        row_axis = writer.block_axis("row", count, knobs["rows"], f"program * {knobs['rows']}", COLUMN)
        column_axis = Axis("column", length, is_ragged=length % knobs["columns"] != 0)
        kept = unflatten(along(row_axis), shape, [dim for dim in spec.order if dim not in dims])
        reduced = unflatten(along(column_axis), shape, [dim for dim in spec.order if dim in dims])
        position = tuple(outer + inner for outer, inner in zip(kept, reduced, strict=True))
        row = writer.evaluator.row = Row(position, shape, tuple(dims), row_axis, knobs["columns"] < length)
        seeds = {anchor: propagate(anchor, {}, row) or () for anchor in spec.anchors if kind_of(anchor) == "reduction"}
        writer.place(dict.fromkeys(spec.anchors, position) | seeds)
        stores = [output.stored() for output in writer.outputs()]
        writer.pdl_wait()
        writer.pdl_trigger()
        passes = RowPasses(writer, column_axis, knobs["rows"], knobs["columns"])
        (passes.write_looped if row.is_looped else passes.write_whole)(stores)
        return [writer.finish(ceil_div(count, knobs["rows"]), knobs["warps"])]
