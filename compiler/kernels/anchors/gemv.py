"""GEMVs: a few rows times a weight, which is on its way from memory before the last kernel ends."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from functools import cached_property

import torch

from compiler.ir.graph import Node, sources_of
from compiler.ir.layout import SECTOR, ceil_div, next_power_of_two
from compiler.kernels.anchors.gemm import widened_weight
from compiler.kernels.anchors.row_passes import RowPasses
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.kernels.writer import COLUMN, ROW, Writer
from compiler.lowering.index import ZERO, Index, Position, along, broadcast, unflatten, weighted_sum
from compiler.lowering.memory import load, mask_for
from compiler.lowering.ops.reductions import LONGEST_TILE, Row
from compiler.lowering.ops.table import LOWERINGS, kind_of, row_dims
from compiler.lowering.value import FLOAT8, HALVES, Axis, Value, apply, typed, variable, where
from compiler.passes.gemv import DEEPEST, FEW_ROWS

_MOST_STEPS = DEEPEST // LONGEST_TILE
_BYTES_PER_THREAD = 256  # Of weights in registers.
_BEST_BYTES, _LEAST_BYTES = 24 << 10, 4 << 10  # For one program.
_BASE, _BITS_OF_BASE = 1.5 * 2**23, 0x4B400000
_SHARING = 8  # Rows of codes that repay the widening of a piece of the activation.

_Weights = list[list[list[Value]]]
"""By step, and by anchor or row: the values that a product is made from."""


class Gemv(Variant):
    """A program takes `block_n` outputs, in unrolled steps of `block_k`. With `early`, it loads before its PDL wait.

    Each of the spec's lanes has programs of its own, so projections that share a row need no merged weight.
    """

    name = "gemv"

    @cached_property
    def lanes(self) -> list[list[Node]]:
        """The anchors, in groups whose results meet in the epilogue."""
        spec = self.spec
        sources: dict[Node, frozenset[Node]] = {}
        for node in spec.graph.nodes:
            inherited = (sources.get(operand, frozenset()) for operand in node.operands)
            sources[node] = frozenset([node]) if node in spec.anchors else frozenset().union(*inherited)
        lanes: list[frozenset[Node]] = []
        for found in (sources[output] for output in spec.graph.outputs):
            lanes = [
                *(lane for lane in lanes if not lane & found),
                found.union(*(each for each in lanes if each & found)),
            ]
        return [[anchor for anchor in spec.anchors if anchor in lane] for lane in lanes]

    @cached_property
    def _stored(self) -> tuple[int, bool]:
        """The size of the first weight's elements, which may be narrow, and whether they lie along k in memory."""
        node, k = self.spec.anchors[0].operands[-1], Axis("k", self.spec.sizes["k"])
        position: Position = (along(k), ZERO)
        while node.op != "input":
            source, pull = max(node.operands, key=_largest_input), LOWERINGS[node.op].pull
            if not pull and kind_of(node) != "pointwise":
                return 1, True
            node, position = source, pull(node, position) if pull else broadcast(position, source.shape)
        terms = weighted_sum(position, node.type.strides).terms
        return node.dtype.itemsize, any(factor == 1 for _, factor in terms)

    def space(self) -> Space | None:
        sizes, anchor = self.spec.sizes, self.spec.anchors[0]
        if len(anchor.shape) != 2 or sizes["m"] > FEW_ROWS or sizes["k"] > DEEPEST or self.spec.multiplies_codes:
            return None
        depths = powers_of_two(32, LONGEST_TILE, sizes["k"])
        return {
            "block_n": powers_of_two(1, 128, max(anchor.shape[1] for anchor in self.spec.anchors)),
            "block_k": tuple(depth for depth in depths if depth * _MOST_STEPS >= sizes["k"]),
            "warps": (1, 2, 4, 8, 16),
            "early": (0, 1),
        }

    def programs(self, lane: list[Node], knobs: Knobs) -> int:
        return ceil_div(lane[0].shape[1], knobs["block_n"] * knobs.get("turns", 1))

    def step_bytes(self, knobs: Knobs) -> int:
        return knobs["block_n"] * knobs["block_k"] * self._stored[0] * max(map(len, self.lanes))

    def objection(self, knobs: Knobs) -> str | None:
        if self.step_bytes(knobs) > _BYTES_PER_THREAD * 32 * knobs["warps"]:
            return "the weights would not fit in registers"
        packing = 2 if self._stored[0] == 1 else 1
        elements = max(knobs["block_n"] * knobs["block_k"] // packing, knobs["block_k"])
        return self.tile_objection(elements, knobs["warps"], 128 // self.spec.sizes["m"])

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space, sizes, (itemsize, lies_along_k) = self.space(), self.spec.sizes, self._stored
        assert space is not None
        for block_n, block_k, warps in itertools.product(space["block_n"], space["block_k"], space["warps"]):
            knobs = {"block_n": block_n, "block_k": block_k, "warps": warps, "early": 1}
            steps = ceil_div(sizes["k"], block_k)
            nbytes, programs = steps * self.step_bytes(knobs), sum(self.programs(lane, knobs) for lane in self.lanes)
            run = (block_k if lies_along_k else block_n) * itemsize
            misfit = abs(math.log2(nbytes / _BEST_BYTES)) + 2 * max(0.0, math.log2(self.device.processors / programs))
            misfit += abs(math.log2(self.step_bytes(knobs) / (32 * warps * 96))) + 0.3 * abs(math.log2(warps / 4))
            misfit += (steps * block_k / sizes["k"] - 1) + 0.6 * (steps - 1)
            misfit += 3 * max(0.0, math.log2(_LEAST_BYTES / nbytes))
            misfit += 8 * max(0.0, math.log2(SECTOR / run))
            misfit += 2 * max(0.0, math.log2(_SHARING / (block_n * max(map(len, self.lanes))))) * (itemsize == 1)
            # With more rows than one, the race decides whether it beats the tensor cores.
            yield (LAUNCH_US + self.memory_us) * (1 + 0.01 * misfit) * (1 if sizes["m"] == 1 else 2), knobs

    def write(self, knobs: Knobs) -> list[KernelSource]:
        writer, start = Writer(self.spec, self.device), 0
        for lane in self.lanes:
            end = start + self.programs(lane, knobs)
            condition = f"if (program >= {start}) & (program < {end}):"
            with writer.block(condition) if len(self.lanes) > 1 else contextlib.nullcontext():
                self._write_lane(writer, knobs, lane, f"(program - {start})" if start else "program")
            start = end
        return [writer.finish(start, knobs["warps"])]

    def _write_lane(self, writer: Writer, knobs: Knobs, lane: list[Node], program: str) -> None:
        depth, block_n, turns = self.spec.sizes["k"], knobs["block_n"], knobs.get("turns", 1)

        def columns(turn: str = "") -> Axis:
            start = f"{program} * {block_n * turns}" + (f" + {turn} * {block_n}" if turn else "")
            return writer.block_axis(writer.fresh_name("n"), lane[0].shape[1], block_n, start, COLUMN)

        def weights_at(n: Axis) -> _Weights:
            return [[self.weight(writer, anchor, n, k, start) for anchor in lane] for start, k in steps.items()]

        n, steps = columns(), self.steps(writer, knobs)
        weights, fitting = weights_at(n), _BYTES_PER_THREAD * 32 * knobs["warps"] // self.step_bytes(knobs)
        is_early = knobs["early"] and self.spec.has_settled_weights
        if is_early:
            writer.pdl_trigger()
            writer.emit_loads(_flat(weights[:fitting]))
        writer.pdl_wait()
        writer.emit_loads(_flat(weights[:fitting]))
        column = writer.block_axis("column", depth, next_power_of_two(depth), None, ROW) if self._statistics else None
        statistics = [self._statistic(writer, node, column) for node in self._statistics if column]
        rows = [ZERO + row for row in range(self.spec.sizes["m"])]
        lefts = [[self.left(writer, lane[0], row, k, start) for row in rows] for start, k in steps.items()]
        totals = [[writer.fresh_name("total") for _ in lane] for _ in rows]

        def stores_at(n: Axis) -> list[Value]:
            pairs = zip(rows, totals, strict=True)
            return [each for row, names in pairs for each in _epilogue(writer, lane, row, n, names)]

        stores = stores_at(n) if turns == 1 else []
        writer.emit_loads([*_flat(lefts[:fitting]), *stores])  # All at once, so that they wait together.
        if column:
            RowPasses(writer, column, 1, next_power_of_two(depth)).write_whole(statistics)
        if turns == 1:
            self._write_sums(writer, knobs, weights, lefts, totals)
        else:
            for piece in _flat(lefts):
                writer.emit(piece)
            held = [writer.emit(each) for each in _flat(weights)]
            with writer.block(f"for turn in range({turns}):"):
                ahead = [writer.emit(each) for each in _flat(weights_at(columns(f"tl.minimum(turn + 1, {turns - 1})")))]
                writer.emit_loads(later := stores_at(columns("turn")))
                self._write_sums(writer, knobs, weights, lefts, totals)
                for store in later:
                    writer.emit(store)
                writer.line(f"{', '.join(held)} = {', '.join(ahead)}")
        if not is_early:
            writer.pdl_trigger()
        for store in stores:
            writer.emit(store)

    def _write_sums(
        self, writer: Writer, knobs: Knobs, weights: _Weights, lefts: _Weights, totals: list[list[str]]
    ) -> None:
        for step, (tiles, pieces) in enumerate(zip(weights, lefts, strict=True)):
            for left, names in zip(pieces, totals, strict=True):
                for tile, name in zip(tiles, names, strict=True):
                    writer.line(f"{name} {'+=' if step else '='} {writer.emit(self.products(tile, left, knobs))}")
        for names in totals:
            for name, tile in zip(names, weights[0], strict=True):
                writer.line(f"{name} = {self.finished(name, tile, writer)}")

    @cached_property
    def _statistics(self) -> list[Node]:
        """Each program works out the row's norm for itself, which is quicker than a kernel for it."""
        return [node for node in self.spec.graph.nodes if kind_of(node) == "reduction"]

    def _statistic(self, writer: Writer, node: Node, column: Axis) -> Value:
        shape = node.source.shape
        writer.evaluator.row = Row(unflatten(along(column), shape), shape, tuple(row_dims(node)), Axis("row", 1))
        return writer.evaluator.value(node, (ZERO,) * len(node.shape))

    def steps(self, writer: Writer, knobs: Knobs) -> dict[int, Axis]:
        """By where each starts along k."""
        depth, block = self.spec.sizes["k"], knobs["block_k"]
        return {
            start: writer.block_axis(writer.fresh_name("k"), min(block, depth - start), block, None, ROW)
            for start in range(0, depth, block)
        }

    def left(self, writer: Writer, anchor: Node, row: Index, k: Axis, start: int) -> list[Value]:
        return [masked_left(writer, anchor, (row, along(k) + start), k)]

    def weight(self, writer: Writer, anchor: Node, n: Axis, k: Axis, start: int) -> list[Value]:
        if (weight := anchor.operands[-1]).op != "input":
            scaled = _scaled_codes(writer.evaluator.value(weight, (along(k) + start, along(n))), k)
            return scaled or [widened_weight(writer, weight, along(k) + start, (), k, n)]
        offset = weighted_sum((along(k) + start, along(n)), weight.type.strides)
        return [load(writer.evaluator.pointers[weight], weight.dtype, offset, (), (n, k))]

    def products(self, weight: list[Value], left: list[Value], knobs: Knobs) -> Value:
        """One step's, which are still to be summed along their second axis."""
        return weight[0].widened() * left[0]

    def finished(self, total: str, weight: list[Value], writer: Writer) -> str:
        """A row's scale is applied once, to its sum."""
        summed = f"tl.sum({total}, 1, keep_dims=True)"
        return f"{summed} * {writer.emit(weight[1])}" if len(weight) > 1 else summed


def _flat(nested: _Weights) -> list[Value]:
    return [value for step in nested for values in step for value in values]


def _scaled_codes(weight: Value, k: Axis) -> list[Value] | None:
    """The two factors, if it is a load of one-byte codes times a scale that is the same all along k."""
    product = _uncast(weight)
    if product.template != "{0} * {1}" or k.size == 1:
        return None
    codes, scale = sorted(product.args, key=lambda factor: k not in factor.axes)
    codes = _uncast(codes)
    if codes.role != "load" or codes.dtype not in (FLOAT8, torch.int8) or k not in codes.axes or k in scale.axes:
        return None
    if codes.axes != product.axes:
        return None
    if codes.dtype == torch.int8:  # Converting takes a slow unit. In this float's last bits, the code is simply added.
        bits = apply("{0}.to(tl.float32, bitcast=True)", codes.to(torch.int32) + _BITS_OF_BASE, dtype=torch.float32)
        return [bits - _BASE, typed(scale)]
    return [codes.widened(), typed(scale)]


def _uncast(value: Value) -> Value:
    while value.template == "{0}" or (value.role == "cast" and value.dtype in (*HALVES, torch.float32)):
        value = value.args[0]
    return value


def masked_left(writer: Writer, anchor: Node, position: Position, lanes: Axis) -> Value:
    value = typed(writer.evaluator.value(anchor.operands[-2], position))
    return where(inside, value, 0) if (inside := mask_for((), frozenset([lanes]))) else value


def _largest_input(node: Node) -> int:
    return max((each.type.extent for each in sources_of(node) if each.op == "input"), default=0)


def _epilogue(writer: Writer, lane: list[Node], row: Index, n: Axis, totals: list[str]) -> list[Value]:
    writer.place(dict.fromkeys(lane, (row, along(n))))
    for anchor, name in zip(lane, totals, strict=True):
        total = variable(name, torch.float32, [n], is_half=anchor.dtype in HALVES)
        if anchor.op == "aten.addmm.default":
            total += writer.evaluator.value(anchor.source, (along(n),))
        writer.evaluator.provide(anchor, total)
    return [output.stored() for output in writer.outputs()]
