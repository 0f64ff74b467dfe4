"""What the tiled GEMMs share: the cost model, tile indexing, the main loop's step and the epilogue."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import ceil_div
from compiler.kernels.anchors.gemm_problem import Access, GemmProblem, is_large_gemm
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant
from compiler.kernels.writer import COLUMN, ROW, Output, Writer
from compiler.lowering.index import ZERO, Index, Position, along
from compiler.lowering.memory import Guard, Guards, load, mask_for, needed
from compiler.lowering.value import FLOAT8, HALVES, Axis, Value, apply, counter, typed, variable, where

MOST_ACCUMULATORS = 32_768
"""What the registers of one SM hold, with room left for all else."""

_MOST_PER_THREAD = 128
_SHORTEST_STEP_US = 0.15
_LOAD_BYTES_PER_US = 90e3  # From the L2 cache to one SM.
_FLOPS_PER_US = 5.6e6  # One SM's tensor cores, on 16-bit operands.
_DOT_OPTIONS = {**dict.fromkeys((*HALVES, FLOAT8), ""), torch.int8: ", out_dtype=tl.int32"}
_TO_TF32 = 'tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [{0}], tl.float32, True, 1)'


class Side(NamedTuple):
    """A tile's extent along one axis."""

    axis: Axis
    start: str
    block: int


class Tile(NamedTuple):
    batch: Axis
    rows: tuple[Side, ...]
    columns: Side
    position: Position


def widened_weight(writer: Writer, weight: Node, k: Index, guards: Guards, lanes: Axis, n: Axis) -> Value:
    """A whole tile of a right operand that is computed from a narrow weight, with zeros past its ends."""
    value = typed(writer.evaluator.value(weight, (k, along(n)), needed(guards)))
    inside = mask_for(guards, frozenset([lanes, n]))
    value = value if inside is None else where(inside, value, 0)
    return value if {lanes, n} <= value.axes else where((counter(lanes) >= 0) & (counter(n) >= 0), value, 0)


class Gemm(Variant):
    """A tile is `block_m` by `block_n`. The main loop steps by `block_k`, pipelined over `stages`.

    With `early_loads`, the epilogue's operands are loaded before that loop.
    """

    @cached_property
    def problem(self) -> GemmProblem:
        return GemmProblem.of(self.spec)

    def steps(self, knobs: Knobs) -> int:
        return ceil_div(self.problem.k, knobs["block_k"] * knobs.get("split", 1))

    def row_tiles(self, knobs: Knobs) -> int:
        return ceil_div(self.problem.m, knobs["block_m"])

    def tiles(self, knobs: Knobs) -> int:
        return self.problem.batch * self.row_tiles(knobs) * ceil_div(self.problem.n, knobs["block_n"])

    def stage_bytes(self, knobs: Knobs) -> int:
        width = knobs["block_m"] + knobs["block_n"] * len(self.spec.anchors)
        return width * knobs["block_k"] * self.problem.dtype.itemsize

    def accumulators(self, knobs: Knobs) -> int:
        return knobs["block_m"] * knobs["block_n"] * len(self.spec.anchors)

    def warps_for(self, knobs: Knobs) -> int:
        """The warps to propose for a tile."""
        area = self.accumulators(knobs)
        return 8 if area >= 16_384 else 4 if area >= 512 else 2

    def shared_bytes(self, knobs: Knobs) -> int:
        return self.stage_bytes(knobs) * knobs["stages"]

    def objection(self, knobs: Knobs) -> str | None:
        per_thread = self.accumulators(knobs) // (32 * knobs["warps"])
        if per_thread > _MOST_PER_THREAD:
            return "the accumulators would not fit in registers"
        if self.spec.multiplies_codes and knobs["block_k"] < 32:
            return "the tensor cores take at least 32 codes at a step"
        if per_thread < 4:
            return "most threads would be idle"
        if self.shared_bytes(knobs) > self.device.shared_bytes:
            return "its stages would not fit in shared memory"
        if not knobs.get("resident") and knobs["stages"] > self.steps(knobs) + 1:
            return "it has more stages than steps"
        return None

    def mean_steps(self, knobs: Knobs) -> float:
        """The steps that a tile takes on average, where some are skipped."""
        return self.steps(knobs)

    def load_us(self, knobs: Knobs) -> float:
        return self.stage_bytes(knobs) / (_LOAD_BYTES_PER_US * self.device.speed.cache)

    def dot_us(self, knobs: Knobs, slowdown: float) -> float:
        """One step's arithmetic, if it takes `slowdown` times as long as on an H100's tensor cores in 16 bits."""
        lacks_wgmma = self.device.capability >= 90 and (knobs["block_m"] < 64 or knobs["warps"] < 4)
        return 2 * self.accumulators(knobs) * knobs["block_k"] * slowdown * (2 if lacks_wgmma else 1) / _FLOPS_PER_US

    def arithmetic_us(self, knobs: Knobs) -> float:
        if self.spec.multiplies_codes:
            return self.dot_us(knobs, 0.6 / self.device.speed.tensor_cores)
        if self.problem.dtype in HALVES or knobs.get("tf32"):
            return self.dot_us(knobs, (2.5 if knobs.get("tf32") else 1) / self.device.speed.tensor_cores)
        return self.dot_us(knobs, 24 / self.device.speed.float32)

    def handicap(self, knobs: Knobs) -> float:
        """A factor on the cost, for what the model of a step leaves out."""
        if is_large_gemm(self.spec):  # Our main loop does not keep up its best rate, and these tiles come nearest.
            return 1.15 if (knobs["block_m"], knobs["block_k"] * self.problem.dtype.itemsize) == (128, 128) else 1.22
        # Without tensor cores, a plain loop sums less accurately than the library does.
        return 2 if self.problem.dtype == torch.float32 and not self.spec.tf32 else 1

    def cost(self, knobs: Knobs) -> float:
        area, split, steps = self.accumulators(knobs), knobs.get("split", 1), self.mean_steps(knobs)
        busy = max(self.arithmetic_us(knobs), self.load_us(knobs)) + 0.02
        queue = ceil_div(self.tiles(knobs) * split, self.device.processors)
        occupancy = max(1, min(queue, self.device.shared_bytes // self.shared_bytes(knobs), MOST_ACCUMULATORS // area))
        # Programs that share an SM hide each other's latency.
        first_load = self.load_us(knobs) * (not knobs.get("resident"))
        waits = 0.6 + first_load + steps * max(0.0, _SHORTEST_STEP_US - busy) + area / 16_384 * 1.2
        work = steps * busy + area / 16_384 * (0.3 + 0.05 * len(self.spec.graph.nodes))
        split_k_us = 1.2 + split * area / 16_384 if split > 1 else 0
        total = max(queue * (work + waits / occupancy), self.memory_us + 0.1 * queue * work)
        return (LAUNCH_US + total + split_k_us) * (1.5 if knobs["stages"] < min(3, steps) else 1) * self.handicap(knobs)

    def locate(self, writer: Writer, knobs: Knobs) -> Tile:
        """The tile whose number is in the kernel's variable `tile`."""
        problem, block_n = self.problem, knobs["block_n"]
        down, across = self.row_tiles(knobs), ceil_div(problem.n, block_n)
        within, which = "tile", f"tile // {down * across}"
        if problem.shares_left:
            within, which = f"tile // {problem.batch}", f"tile % {problem.batch}"
        # Neighbouring programs share a tile of the larger operand, so that it comes from memory once.
        if problem.m >= problem.n:
            writer.line(f"row_tile, n_start = {within} // {across} % {down}, {within} % {across} * {block_n}")
        else:
            writer.line(f"row_tile, n_start = {within} % {down}, {within} // {down} % {across} * {block_n}")
        batch = writer.scalar_axis("batch", problem.batch, which)
        columns = Side(writer.block_axis("n", problem.n, block_n, "n_start", ROW), "n_start", block_n)
        return self.locate_rows(writer, knobs, batch, columns)

    def locate_rows(self, writer: Writer, knobs: Knobs, batch: Axis, columns: Side) -> Tile:
        writer.line(f"m_start = row_tile * {knobs['block_m']}")
        m = writer.block_axis("m", self.problem.m, knobs["block_m"], "m_start", COLUMN)
        position = self.problem.position(along(batch), along(m), along(columns.axis))
        return Tile(batch, (Side(m, "m_start", knobs["block_m"]),), columns, position)

    def epilogue(self, writer: Writer, tile: Tile) -> list[Output]:
        writer.place(dict.fromkeys(self.spec.anchors, tile.position))
        axes = [tile.batch, *(side.axis for side in (*tile.rows, tile.columns))]
        for number, anchor in enumerate(self.spec.anchors):
            total = variable(f"total{number}", torch.float32, axes, is_half=anchor.dtype in HALVES)
            if self.spec.multiplies_codes:
                row, column = tile.position
                total = apply("{0}.to(tl.float32)", total)
                total *= writer.evaluator.value(anchor.args["row_scales"], (row, ZERO))
                total *= writer.evaluator.value(anchor.args["column_scales"], (column,))
            if anchor.op == "aten.addmm.default" or (self.spec.multiplies_codes and anchor.args["bias"]):
                total += writer.evaluator.value(anchor.source, tile.position[-1:])
            writer.evaluator.provide(anchor, total)
        return writer.outputs()

    def start_totals(self, writer: Writer, knobs: Knobs) -> None:
        dtype = "float32" if self.problem.dtype.is_floating_point else "int32"
        for number in range(len(self.spec.anchors)):
            writer.line(f"total{number} = tl.zeros(({knobs['block_m']}, {knobs['block_n']}), tl.{dtype})")

    def read(self, writer: Writer, access: Access, k: Index, *cover: Axis) -> Value:
        """Loads part of a matrix by pointer, with zeros past its end along k."""
        pointer, guards = writer.evaluator.pointers[access.operand], (*access.guards, Guard(k, self.problem.k))
        return load(pointer, self.problem.dtype, access.offset, guards, cover)

    def finish_totals(self, writer: Writer, knobs: Knobs, tile: Tile) -> None:
        """Emits what must come between the whole sum and the epilogue."""

    def accumulate(self, writer: Writer, knobs: Knobs, left: Value, rights: list[Value]) -> None:
        precision = _DOT_OPTIONS.get(left.dtype, f', input_precision="{"tf32" if knobs.get("tf32") else "ieee"}"')
        # Tensor cores truncate to TF32, which has twice the error of rounding.
        names = [writer.emit(apply(_TO_TF32, tile) if knobs.get("tf32") else tile) for tile in (left, *rights)]
        for number, right in enumerate(names[1:]):
            writer.line(f"total{number} = tl.dot({names[0]}, {right}, total{number}{precision})")
