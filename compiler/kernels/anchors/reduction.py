"""Kernels that reduce rows: sums, norms, softmax, and any number of them over the same rows."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from compiler.ir.sort_ops import LEADERS, RANKS
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant, ceil_div, next_power_of_two, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.kernels.writer import COLUMN, ROW, Writer
from compiler.lowering.epilogue_index import propagate
from compiler.lowering.index import along, unflatten
from compiler.lowering.memory import mask_for
from compiler.lowering.ops.reductions import LONGEST_TILE, REDUCE_OPS, Row
from compiler.lowering.ops.table import LOWERINGS, kind_of, row_dims
from compiler.lowering.value import TRITON_TYPES, Axis, Value, constant, typed, walk, where

_MOST_PER_THREAD = 128
_FULL_WARP = 32 * _MOST_PER_THREAD  # Of 16-bit elements.
_LONG_ROW, _SECTOR_BYTES = 256, 32
_VECTOR = 8  # Elements of 16 bits in the widest access.
_RANKED_TOGETHER = 8  # They share one read of the row that they are compared with.
_COMBINE = {"sum": "{0} + {1}", "max": "tl.maximum({0}, {1})", "min": "tl.minimum({0}, {1})"}
_KEEPS = {"argmax": ">=", "argmin": "<="}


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
        together = min(count, _SECTOR_BYTES // largest.dtype.itemsize if largest and is_scarce else 32)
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
        passes = Passes(writer, column_axis, knobs["rows"], knobs["columns"])
        (passes.write_looped if row.is_looped else passes.write_whole)(stores)
        return [writer.finish(ceil_div(count, knobs["rows"]), knobs["warps"])]


class Passes:
    """Emits values with the reductions that they depend on."""

    def __init__(self, writer: Writer, column: Axis, rows: int, columns: int) -> None:
        self._writer, self._column, self._columns, self._tile = writer, column, columns, f"({rows}, {columns})"

    def write_whole(self, stores: list[Value]) -> None:
        writer = self._writer
        writer.block_axis("column", self._column.size, self._columns, None, ROW)
        writer.emit_loads(stores)
        results: dict[tuple[str, str], str] = {}
        for reduction in (value for value in walk(stores) if value.role in REDUCE_OPS):
            key = (reduction.role, writer.emit(self._masked(reduction)))
            if key not in results:
                results[key] = self._reduce(reduction, f"tl.broadcast_to({key[1]}, {self._tile})")
            writer.bind(reduction, results[key])
        for store in stores:
            writer.emit(store)

    def write_looped(self, stores: list[Value]) -> None:
        """One pass over the row for each level of dependent reductions, and a last one for full-row outputs."""
        writer = self._writer
        depth: dict[Value, int] = {}
        for value in walk(stores):
            depth[value] = max((depth[arg] for arg in value.args), default=0) + (value.role in REDUCE_OPS)
        for level in range(1, max(depth.values()) + 1):
            due = [value for value in depth if value.role in REDUCE_OPS and depth[value] == level]
            partials = {reduction: writer.fresh_name("partial") for reduction in due}
            for reduction, name in partials.items():
                start = writer.emit(_identity(reduction))
                writer.line(f"{name} = tl.zeros({self._tile}, tl.{TRITON_TYPES[reduction.args[0].dtype]}) + {start}")
                if reduction.role in _KEEPS:
                    writer.line(f"{name}_step = tl.zeros({self._tile}, tl.int32)")
            for _ in self._loops():
                for reduction, name in partials.items():
                    term = writer.emit(self._masked(reduction))
                    self._accumulate(reduction, name, term)
            for reduction, name in partials.items():
                writer.bind(
                    reduction, (self._first_place if reduction.role in _KEEPS else self._reduce)(reduction, name)
                )
        for store in stores:
            if self._column not in store.axes:
                writer.emit(store)
        if full := [store for store in stores if self._column in store.axes]:
            for _ in self._loops():
                for store in full:
                    writer.emit(store)

    def _accumulate(self, reduction: Value, name: str, term: str) -> None:
        if reduction.role not in _KEEPS:
            self._writer.line(f"{name} = {_COMBINE[reduction.role].format(name, term)}")
            return
        self._writer.line(f"keeps = ({name} {_KEEPS[reduction.role]} {term}) | ({name} != {name})")  # NaN wins.
        self._writer.line(f"{name}, {name}_step = tl.where(keeps, {name}, {term}), tl.where(keeps, {name}_step, step)")

    def _first_place(self, reduction: Value, name: str) -> str:
        """Each column has kept its first extreme, and the step that brought it."""
        writer, result = self._writer, self._writer.fresh_name(reduction.role)
        writer.line(f"is_nan = {name} != {name}")
        writer.line("has_nan = tl.max(is_nan.to(tl.int32), 1, keep_dims=True) > 0")
        writer.line(f"found = tl.where(has_nan, is_nan, {name} == tl.{reduction.role[3:]}({name}, 1, keep_dims=True))")
        place = f"{name}_step.to(tl.int64) * {self._columns} + tl.arange(0, {self._columns}){ROW}"
        writer.line(f"{result} = tl.min(tl.where(found, {place}, {self._column.size}), 1, keep_dims=True)")
        return result

    def _loops(self) -> Iterator[None]:
        """The caller emits a loop's body at each turn. An odd length's mask would make every access a scalar one,
        so there the last step has a loop of its own."""
        writer, steps = self._writer, ceil_div(self._column.size, self._columns)
        is_peeled = steps > 1 and self._column.size % _VECTOR != 0
        loops = [(f"{steps - 1}", True), (f"{steps - 1}, {steps}", False)] if is_peeled else [(f"{steps}", False)]
        for span, is_unmasked in loops:
            with writer.block(f"for step in range({span}):"):
                start = f"{writer.as_index('step')} * {self._columns}"
                writer.block_axis("column", self._column.size, self._columns, start, ROW)
                if is_unmasked and (inside := mask_for((), frozenset([self._column]))):
                    writer.assume(inside, f"tl.full((1, {self._columns}), True, tl.int1)")
                yield

    def _masked(self, reduction: Value) -> Value:
        inside, value = mask_for((), frozenset([self._column])), reduction.args[0]
        return where(inside, value, _identity(reduction)) if inside else typed(value)

    def _reduce(self, reduction: Value, tile: str) -> str:
        name = self._writer.fresh_name(reduction.role)
        self._writer.line(f"{name} = tl.{reduction.role}({tile}, 1, keep_dims=True)")
        return name


def _identity(reduction: Value) -> Value:
    dtype, is_max = reduction.args[0].dtype, reduction.role.endswith("max")
    if reduction.role == "sum":
        return constant(0, dtype)
    if dtype.is_floating_point:
        return constant(-math.inf if is_max else math.inf, dtype)
    return constant(torch.iinfo(dtype).min if is_max else torch.iinfo(dtype).max, dtype)
