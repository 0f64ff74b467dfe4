"""Tiled products with a fused epilogue, for matrices and convolutions alike."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property

import torch

from compiler.anchors.problem import Access, Problem
from compiler.anchors.variant import LAUNCH_US, Knobs, Variant, ceil_div, powers_of_two
from compiler.candidate import Space
from compiler.codegen.index import Index, along
from compiler.codegen.memory import Guard, load
from compiler.codegen.source import KernelSource, Parameter
from compiler.codegen.value import HALVES, Axis, Value, apply, variable
from compiler.codegen.writer import COLUMN, ROW, Output, Writer

_SPLITS = (1, 2, 3, 4, 6, 8, 9, 12, 16, 24, 32)
_MOST_ACCUMULATORS = 256  # Registers of one thread.
_SHORTEST_STEP_US = 0.15
_LOAD_BYTES_PER_US = 90e3  # From the L2 cache to one processor.
_FLOPS_PER_US = 5.6e6  # One processor's matrix units, on 16-bit operands.
_TO_TF32 = 'tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [{0}], tl.float32, True, 1)'


class Product(Variant):
    """What the two ways of loading tiles share."""

    @cached_property
    def problem(self) -> Problem:
        return Problem.of(self.spec)

    def steps(self, knobs: Knobs) -> int:
        return ceil_div(self.problem.k, knobs["block_k"] * knobs.get("split", 1))

    def tiles(self, knobs: Knobs) -> int:
        problem = self.problem
        return problem.batch * ceil_div(problem.m, knobs["block_m"]) * ceil_div(problem.n, knobs["block_n"])

    def stage_bytes(self, knobs: Knobs) -> int:
        width = knobs["block_m"] + knobs["block_n"] * len(self.spec.anchors)
        return width * knobs["block_k"] * self.problem.dtype.itemsize

    def accumulators(self, knobs: Knobs) -> int:
        return knobs["block_m"] * knobs["block_n"] * len(self.spec.anchors)

    def shared_bytes(self, knobs: Knobs) -> int:
        return self.stage_bytes(knobs) * knobs["stages"]

    def objection(self, knobs: Knobs) -> str | None:
        per_thread = self.accumulators(knobs) // (32 * knobs["warps"])
        if per_thread > _MOST_ACCUMULATORS // 2:
            return "the accumulators would not fit in registers"
        if per_thread < 4:
            return "most threads would be idle"
        if self.shared_bytes(knobs) > self.device.shared_bytes:
            return "its stages would not fit in shared memory"
        return None

    def cost(self, knobs: Knobs) -> float:
        area, split, itemsize = self.accumulators(knobs), knobs.get("split", 1), self.problem.dtype.itemsize
        rate = _FLOPS_PER_US / (1 if itemsize == 2 else 2.5 if knobs.get("tf32") else 24)
        rate *= (
            1 if knobs["block_m"] >= 64 and knobs["warps"] >= 4 else 0.5
        )  # Smaller tiles miss the wide instructions.
        busy = max(2 * area * knobs["block_k"] / rate, self.stage_bytes(knobs) / _LOAD_BYTES_PER_US)
        queue = ceil_div(self.tiles(knobs) * split, self.device.processors)
        resident = max(1, min(queue, self.device.shared_bytes // self.shared_bytes(knobs), 32_768 // area))
        # Programs that share a processor hide each other's waits.
        waits = 0.6 + self.steps(knobs) * max(0.0, _SHORTEST_STEP_US - busy) + area / 16_384 * 1.2
        work = self.steps(knobs) * busy + area / 16_384 * (0.3 + 0.05 * len(self.spec.graph.nodes))
        joining = 1.2 + split * area / 16_384 if split > 1 else 0
        return LAUNCH_US + max(queue * (work + waits / resident), self.memory_us + 0.1 * queue * work) + joining

    def tile_axes(self, writer: Writer, knobs: Knobs, tile: str) -> tuple[Axis, Axis, Axis]:
        problem, block_m, block_n = self.problem, knobs["block_m"], knobs["block_n"]
        down, across = ceil_div(problem.m, block_m), ceil_div(problem.n, block_n)
        # Neighbouring programs share a tile of the larger operand, so that it comes from memory once.
        row, column = (
            (f"// {across} % {down}", f"% {across}")
            if problem.m >= problem.n
            else (f"% {down}", f"// {down} % {across}")
        )
        writer.line(f"m_start, n_start = {tile} {row} * {block_m}, {tile} {column} * {block_n}")
        return (
            writer.scalar_axis("batch", problem.batch, f"{tile} // {down * across}"),
            writer.block_axis("m", problem.m, block_m, "m_start", COLUMN),
            writer.block_axis("n", problem.n, block_n, "n_start", ROW),
        )

    def epilogue(self, writer: Writer, batch: Axis, m: Axis, n: Axis) -> list[Output]:
        home = self.problem.home(along(batch), along(m), along(n))
        writer.place(dict.fromkeys(self.spec.anchors, home))
        for number, anchor in enumerate(self.spec.anchors):
            total = variable(f"total{number}", torch.float32, [batch, m, n], coarse=anchor.dtype in HALVES)
            has_bias = anchor.op == "aten.addmm.default"
            writer.evaluator.provide(
                anchor, total + writer.evaluator.value(anchor.source, home[-1:]) if has_bias else total
            )
        return writer.outputs()

    def start_totals(self, writer: Writer, knobs: Knobs) -> None:
        for number in range(len(self.spec.anchors)):
            writer.line(f"total{number} = tl.zeros(({knobs['block_m']}, {knobs['block_n']}), tl.float32)")

    def accumulate(self, writer: Writer, knobs: Knobs, left: Value, rights: list[Value]) -> None:
        precision = "" if left.dtype in HALVES else f', input_precision="{"tf32" if knobs.get("tf32") else "ieee"}"'
        # The matrix units would cut the low bits off, which doubles the error that rounding them leaves.
        names = [writer.emit(apply(_TO_TF32, tile) if knobs.get("tf32") else tile) for tile in (left, *rights)]
        for number, right in enumerate(names[1:]):
            writer.line(f"total{number} = tl.dot({names[0]}, {right}, total{number}{precision})")


class Pointers(Product):
    """Loads through any index map, and can split a deep product among programs."""

    name = "pointers"

    def space(self) -> Space | None:
        if not self.device.has_matrix_units:
            return None
        problem = self.problem
        return {
            "block_m": powers_of_two(16, 256, problem.m),
            "block_n": powers_of_two(16, 256, problem.n),
            "block_k": powers_of_two(16, 256, problem.k),
            "warps": (1, 2, 4, 8),
            "stages": (1, 2, 3, 4, 5, 6, 8),
            "split": tuple(split for split in _SPLITS if split == 1 or problem.k >= 64 * split),
            "early_loads": (0, 1),
        } | ({"tf32": (0, 1)} if self.spec.tf32 and self.device.capability else {})

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space, problem = self.space(), self.problem
        assert space is not None
        depths = [depth for depth in space["block_k"] if 64 <= depth * problem.dtype.itemsize <= 512]
        for block_m, block_n, block_k in itertools.product(
            space["block_m"], space["block_n"], depths or space["block_k"][-1:]
        ):
            knobs = {"block_m": block_m, "block_n": block_n, "block_k": block_k, "split": 1}
            area, tiles = self.accumulators(knobs), self.tiles(knobs)
            if area > 32_768 or (tiles > 16 * self.device.processors and area < min(4096, 64 * problem.n)):
                continue
            knobs |= {"warps": 8 if area >= 16_384 else 4 if area >= 512 else 2, "early_loads": int(area <= 4096)}
            knobs |= {"tf32": 1} if "tf32" in space else {}
            for split in space["split"]:
                if split == 1 or tiles * split <= 2 * self.device.processors:
                    knobs = knobs | {"split": split}
                    deepest = 6 if tiles * split <= self.device.processors else 4 if area <= 8192 else 3
                    stages = max(
                        1, min(deepest, self.steps(knobs) + 1, self.device.shared_bytes // self.stage_bytes(knobs))
                    )
                    straddles = problem.run_length % block_k and problem.run_length < problem.k
                    knobs["stages"] = stages
                    yield (
                        self.cost(knobs)
                        * (1.25 if straddles else 1)
                        * (1.5 if stages < min(3, self.steps(knobs)) else 1),
                        knobs,
                    )

    def objection(self, knobs: Knobs) -> str | None:
        split = knobs["split"]
        if split > 1 and (split - 1) * self.steps(knobs) * knobs["block_k"] >= self.problem.k:
            return "a part of the split would have nothing to do"
        if split > 1 and self.tiles(knobs) * split > 8 * self.device.processors:
            return "there are enough tiles without a split"
        if knobs["stages"] > self.steps(knobs) + 1:
            return "it has more stages than steps"
        return super().objection(knobs)

    def write(self, knobs: Knobs) -> list[KernelSource]:
        writer, problem = Writer(self.spec, self.device), self.problem
        split, steps, block_k = knobs["split"], self.steps(knobs), knobs["block_k"]
        writer.line(f"tile, part = program // {split}, program % {split}" if split > 1 else "tile = program")
        batch, m, n = self.tile_axes(writer, knobs, "tile")
        k_left = writer.block_axis("k_left", block_k, block_k, None, ROW)
        k_right = writer.block_axis("k_right", block_k, block_k, None, COLUMN)
        stores = [output.stored() for output in self.epilogue(writer, batch, m, n)]
        self.start_totals(writer, knobs)
        writer.wait_for_inputs()
        if knobs["early_loads"]:
            writer.emit_loads(stores)

        def tile(access: Access, k: Index, *cover: Axis) -> Value:
            pointer = writer.evaluator.pointers[access.operand]
            return load(pointer, problem.dtype, access.offset, (*access.guards, Guard(k, problem.k)), cover)

        with writer.block(f"for turn in range({steps}):"):
            step = writer.scalar_axis("step", steps * split, f"part * {steps} + turn" if split > 1 else "turn")
            across, down = (along(step) * block_k + along(lane) for lane in (k_left, k_right))
            left = tile(problem.left(along(batch), along(m), across), across, m, k_left)
            rights = [
                tile(problem.right(node, along(batch), down, along(n)), down, k_right, n) for node in self.spec.anchors
            ]
            self.accumulate(writer, knobs, left, rights)
        writer.let_next_kernel_start()
        with self._joined_parts(writer, knobs) if split > 1 else nullcontext():
            for store in stores:
                writer.emit(store)
        return [writer.finish(self.tiles(knobs) * split, knobs["warps"], knobs["stages"])]

    @contextmanager
    def _joined_parts(self, writer: Writer, knobs: Knobs) -> Iterator[None]:
        """The last part of a tile to finish adds all of them up, in a fixed order so that results repeat."""
        split, area, tiles = knobs["split"], self.accumulators(knobs), self.tiles(knobs)
        writer.parameters["parts"] = Parameter("parts", "scratch", tiles * split * area, torch.float32)
        writer.parameters["arrived"] = Parameter("arrived", "counters", tiles, torch.int32)
        rows, columns = (f"tl.arange(0, {knobs[side]})" for side in ("block_m", "block_n"))
        writer.line(f"own = parts + tile * {split * area} + ({rows}{COLUMN} * {knobs['block_n']} + {columns}{ROW})")
        totals = {f"total{number}": number * area // len(self.spec.anchors) for number in range(len(self.spec.anchors))}
        for total, start in totals.items():
            writer.line(f"tl.store(own + (part * {area} + {start}), {total})")
        writer.line("tl.debug_barrier()")
        with writer.block(f"if tl.atomic_add(arrived + tile, 1) == {split - 1}:"):
            for total, start in totals.items():
                for part in range(split):
                    writer.line(
                        f'{total} {"+=" if part else "="} tl.load(own + {part * area + start}, cache_modifier=".cg")'
                    )
            yield
            writer.line("tl.store(arrived + tile, 0)")
