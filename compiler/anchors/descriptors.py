"""Products whose tiles the copy engine moves (sm90 and newer), on a grid that can stay resident."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import nullcontext

import torch

from compiler.anchors.product import Product
from compiler.anchors.variant import Knobs, powers_of_two
from compiler.candidate import Space
from compiler.codegen.index import ZERO
from compiler.codegen.memory import statement
from compiler.codegen.source import Descriptor, KernelSource
from compiler.codegen.value import HALVES, Axis, Value
from compiler.codegen.writer import Output, Writer
from compiler.graph import Node
from compiler.layout import ALIGNMENT


class Descriptors(Product):
    name = "descriptors"

    def _operands(self) -> list[Node]:
        rights = [self.problem.right(anchor, ZERO, ZERO, ZERO) for anchor in self.spec.anchors]
        return [access.operand for access in (self.problem.left(ZERO, ZERO, ZERO), *rights)]

    def space(self) -> Space | None:
        problem = self.problem
        if self.device.capability < 90 or problem.dtype not in HALVES or self.spec.index_type != torch.int32:
            return None
        if problem.batch > 1 or min(problem.m, problem.n, problem.k) < 32:
            return None
        for operand, strides in zip(self._operands(), problem.matrices(), strict=True):
            if not _suits_copy_engine(strides, problem.dtype) or operand.args["alignment"] < ALIGNMENT:
                return None
        return {
            "block_m": powers_of_two(64, 256, problem.m),
            "block_n": powers_of_two(16, 256, problem.n),
            "block_k": powers_of_two(32, 256, problem.k),
            "warps": (4, 8),
            "stages": (2, 3, 4, 5, 6, 8),
            "resident": (0, 1, 2, 3),
            "early_loads": (0, 1),
        }

    def shared_bytes(self, knobs: Knobs) -> int:
        # A resident program stages its result while the next tile's operands arrive.
        result = knobs["block_m"] * knobs["block_n"] * self.spec.outputs[0].dtype.itemsize
        return super().shared_bytes(knobs) + 1024 + (result if knobs["resident"] else 0)

    def objection(self, knobs: Knobs) -> str | None:
        resident = knobs["resident"]
        if resident and resident * self.device.processors >= self.tiles(knobs):
            return "there are too few tiles to keep programs resident"
        if (
            resident * self.shared_bytes(knobs) > self.device.shared_bytes
            or resident * self.accumulators(knobs) > 32_768
        ):
            return "so many programs would not fit on a processor"
        if not resident and knobs["stages"] > self.steps(knobs) + 1:
            return "it has more stages than steps"
        return super().objection(knobs)

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space = self.space()
        assert space is not None
        depths = [depth for depth in space["block_k"] if depth in (64, 128)] or space["block_k"]
        for block_m, block_n, block_k, resident in itertools.product(
            space["block_m"], space["block_n"], depths, (0, 1, 2)
        ):
            knobs = {"block_m": block_m, "block_n": block_n, "block_k": block_k, "resident": resident}
            area, is_one_wave = self.accumulators(knobs), self.tiles(knobs) <= self.device.processors
            knobs |= {"warps": 8 if area >= 16_384 else 4, "early_loads": int(area <= 4096)}
            for stages in (6, 5, 4, 3, 2) if is_one_wave else (4, 3, 2) if resident else (3, 2):
                if not self.objection(knobs := knobs | {"stages": stages}):
                    factor = 0.88 if resident else 0.97 if is_one_wave else 1.03
                    yield self.cost(knobs) * factor * (1.5 if stages < min(3, self.steps(knobs)) else 1), knobs
                    break

    def write(self, knobs: Knobs) -> list[KernelSource]:
        writer, problem, tiles = Writer(self.spec, self.device), self.problem, self.tiles(knobs)
        programs = knobs["resident"] * self.device.processors or tiles
        writer.wait_for_inputs()
        if not knobs["resident"]:
            writer.line("tile = program")
        loop = f"for tile in tl.range(program, {tiles}, {programs}, flatten=True):"
        with writer.block(loop) if knobs["resident"] else nullcontext():
            batch, m, n = self.tile_axes(writer, knobs, "tile")
            stores = [self._store(writer, knobs, output, m, n) for output in self.epilogue(writer, batch, m, n)]
            self.start_totals(writer, knobs)
            if knobs["early_loads"]:
                writer.emit_loads(stores)
            with writer.block(f"for step in range({self.steps(knobs)}):"):
                depth = ("k", f"step * {knobs['block_k']}")
                sides = [(("m", "m_start"), depth), *[(depth, ("n", "n_start"))] * len(self.spec.anchors)]
                matrices = zip(self._operands(), problem.matrices(), sides, strict=True)
                left, *rights = (self._load(writer, knobs, *matrix) for matrix in matrices)
                self.accumulate(writer, knobs, left, rights)
            if not knobs["resident"]:
                writer.let_next_kernel_start()
            for store in stores:
                writer.emit(store)
        return [writer.finish(programs, knobs["warps"], knobs["stages"])]

    def _load(
        self,
        writer: Writer,
        knobs: Knobs,
        operand: Node,
        strides: tuple[int, ...] | None,
        sides: tuple[tuple[str, str], ...],
    ) -> Value:
        assert strides is not None
        is_transposed = strides[1] != 1
        (outer, row), (inner, column) = reversed(sides) if is_transposed else sides
        shape, block = (
            (self.spec.sizes[outer], self.spec.sizes[inner]),
            (knobs[f"block_{outer}"], knobs[f"block_{inner}"]),
        )
        name = writer.describe(writer.evaluator.pointers[operand], Descriptor(shape, (max(strides), 1), block))
        text = f"{name}.load([{row}, {column}])"
        return Value(f"tl.trans({text})" if is_transposed else text, (), operand.dtype)

    def _store(self, writer: Writer, knobs: Knobs, output: Output, m: Axis, n: Axis) -> Value:
        strides = output.offset.strides([m, n])
        is_matrix = (
            _suits_copy_engine(strides, output.dtype) and not output.offset.offset and {m, n} <= output.value.axes
        )
        if not strides or not is_matrix or strides[1] != 1 or not output.dtype.is_floating_point:
            return output.stored()
        descriptor = Descriptor((m.size, n.size), strides, (knobs["block_m"], knobs["block_n"]))
        name = writer.describe(output.pointer, descriptor)
        return statement(f"{name}.store([m_start, n_start], {{0}})", output.value.to(output.dtype))


def _suits_copy_engine(strides: tuple[int, ...] | None, dtype: torch.dtype) -> bool:
    return strides is not None and min(strides) == 1 and max(strides) * dtype.itemsize % ALIGNMENT == 0
