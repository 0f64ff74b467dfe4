"""Emits reductions along a row: at once where a tile covers it, and otherwise in a loop for each pass."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from compiler.ir.layout import ceil_div
from compiler.kernels.writer import ROW, Writer
from compiler.lowering.memory import mask_for
from compiler.lowering.ops.reductions import REDUCE_OPS
from compiler.lowering.value import TRITON_TYPES, Axis, Value, constant, typed, walk, where

_VECTOR = 8  # Elements of 16 bits in the widest access.
_COMBINE = {"sum": "{0} + {1}", "max": "tl.maximum({0}, {1})", "min": "tl.minimum({0}, {1})"}
_KEEPS = {"argmax": ">=", "argmin": "<="}


class RowPasses:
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
