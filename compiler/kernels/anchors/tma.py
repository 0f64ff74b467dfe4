"""GEMMs that move their tiles by TMA (sm90 and newer), optionally as a persistent kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import ALIGNMENT
from compiler.kernels.anchors.gemm import MOST_ACCUMULATORS, Gemm, Tile
from compiler.kernels.anchors.variant import Knobs, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import Descriptor, KernelSource
from compiler.kernels.writer import Output, Writer
from compiler.lowering.index import ZERO
from compiler.lowering.memory import statement
from compiler.lowering.value import FLOAT8, HALVES, Value


def suits_tma(strides: Sequence[int] | None, dtype: torch.dtype) -> bool:
    """Whether TMA can address this layout: one dimension is contiguous, and the other strides are aligned."""
    if strides is None or min(strides) != 1:
        return False
    return all(stride * dtype.itemsize % ALIGNMENT == 0 for stride in sorted(strides)[1:])


class Descriptors(Gemm):
    """With `resident` > 0 the kernel is persistent: that many programs on each SM loop over the tiles."""

    name = "descriptors"
    dtypes: tuple[torch.dtype, ...] = (*HALVES, FLOAT8, torch.int8)

    def operands(self) -> list[Node]:
        rights = [self.problem.right(anchor, ZERO, ZERO, ZERO) for anchor in self.spec.anchors]
        return [access.operand for access in (self.problem.left(ZERO, ZERO, ZERO), *rights)]

    def can_describe_operands(self) -> bool:
        return all(suits_tma(strides, self.problem.dtype) for strides in self.problem.matrices())

    def space(self) -> Space | None:
        problem = self.problem
        if self.device.capability < 90 or problem.dtype not in self.dtypes or self.spec.index_type != torch.int32:
            return None
        if self.spec.widens_weights:
            return None
        is_aligned = all(operand.args["alignment"] == ALIGNMENT for operand in self.operands())
        if problem.batch > 1 or min(problem.m, problem.k) < 32 or not is_aligned or not self.can_describe_operands():
            return None
        return {
            "block_m": powers_of_two(64, 256, problem.m),
            "block_n": powers_of_two(16, 256, problem.n),
            "block_k": powers_of_two(16 if problem.run_length < 32 else 32, 256, problem.run_length),
            "warps": (4, 8),
            "stages": (2, 3, 4, 5, 6, 8),
            "resident": (0, 1, 2, 3),
            "early_loads": (0, 1),
        }

    def shared_bytes(self, knobs: Knobs) -> int:
        # A persistent program stages its result, and any residual, while the next tile's operands arrive.
        result = knobs["block_m"] * knobs["block_n"] * self.spec.outputs[0].dtype.itemsize
        staged = result + (min(result, 32_768) if self.has_residual else 0)
        return super().shared_bytes(knobs) + 1024 + (staged if knobs["resident"] else 0)

    @cached_property
    def has_residual(self) -> bool:
        """Whether the epilogue reads more than a vector along n."""
        others = [node for node in self.spec.graph.inputs if node not in self.operands()]
        return any(min(node.type.numel, node.type.extent) > self.problem.n for node in others)

    def objection(self, knobs: Knobs) -> str | None:
        resident = knobs["resident"]
        if resident and resident * self.device.processors >= self.tiles(knobs):
            return "there are too few tiles for a persistent kernel"
        if resident and knobs["early_loads"]:
            return "early loads would have to be carried from one tile to the next"
        is_crowded = resident * self.accumulators(knobs) > MOST_ACCUMULATORS
        if is_crowded or resident * self.shared_bytes(knobs) > self.device.shared_bytes:
            return "so many programs would not fit on an SM"
        return super().objection(knobs)

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space = self.space()
        assert space is not None
        usual = (128, 256) if self.spec.multiplies_codes else (64, 128)
        depths = [depth for depth in space["block_k"] if depth in usual] or space["block_k"]
        for values in itertools.product(space["block_m"], space["block_n"], depths, space["resident"][:3]):
            knobs = dict(zip(("block_m", "block_n", "block_k", "resident"), values, strict=True))
            area, is_one_wave = self.accumulators(knobs), self.tiles(knobs) <= self.device.processors
            knobs |= {"warps": self.warps_for(knobs), "early_loads": int(area <= 4096 and not knobs["resident"])}
            for stages in (6, 5, 4, 3, 2) if is_one_wave else (4, 3, 2) if knobs["resident"] else (3, 2):
                if not self.objection(knobs := knobs | {"stages": stages}):
                    yield self.cost(knobs) * (0.88 if knobs["resident"] else 0.97), knobs
                    break

    def write(self, knobs: Knobs) -> list[KernelSource]:
        writer, tiles, is_persistent = Writer(self.spec, self.device), self.tiles(knobs), knobs["resident"] > 0
        programs = knobs["resident"] * self.device.processors or tiles
        writer.pdl_wait()
        if not is_persistent:
            writer.line("tile = program")
        loop = f"for tile in tl.range(program, {tiles}, {programs}, flatten=True):"
        with writer.block(loop) if is_persistent else nullcontext():
            tile = self.locate(writer, knobs)
            stores = [_store(writer, output, tile) for output in self.epilogue(writer, tile)]
            if knobs["early_loads"]:
                writer.emit_loads(stores)
            self.multiply(writer, knobs, tile)
            if not is_persistent:
                writer.pdl_trigger()
            self.finish_totals(writer, knobs, tile)
            for store in stores:
                writer.emit(store)
        return [writer.finish(programs, knobs["warps"], knobs["stages"])]

    def multiply(self, writer: Writer, knobs: Knobs, tile: Tile) -> None:
        self.start_totals(writer, knobs)
        with writer.block(f"for step in range({self.steps(knobs)}):"):
            left, *rights = self._load_step(writer, knobs)
            self.accumulate(writer, knobs, left, rights)

    def _load_step(self, writer: Writer, knobs: Knobs) -> list[Value]:
        """The left operand's tile and each right one's."""
        starts = {"m": "m_start", "n": "n_start", "k": f"step * {knobs['block_k']}"}
        loaded: list[Value] = []
        for operand, strides in zip(self.operands(), self.problem.matrices(), strict=True):
            assert strides is not None
            is_transposed = strides[1] != 1
            sides = ("kn" if loaded else "mk")[:: -1 if is_transposed else 1]
            shape = tuple(self.spec.sizes[side] for side in sides)
            block = tuple(knobs[f"block_{side}"] for side in sides)
            name = writer.describe(writer.evaluator.pointers[operand], Descriptor(shape, (max(strides), 1), block))
            text = f"{name}.load([{', '.join(starts[side] for side in sides)}])"
            loaded.append(Value(f"tl.trans({text})" if is_transposed else text, (), operand.dtype))
        return loaded


def _store(writer: Writer, output: Output, tile: Tile) -> Value:
    """Stores by TMA where the tile is a box in the output, and otherwise by pointer."""
    sides = [side for side in (*tile.rows, tile.columns) if side.axis.size > 1 or side.block > 1]
    axes = [side.axis for side in sides]
    strides = output.offset.strides(axes)
    is_box = suits_tma(strides, output.dtype) and not output.offset.offset and set(axes) <= output.value.axes
    if not strides or not is_box or strides[-1] != 1 or not output.dtype.is_floating_point:
        return output.stored()
    block = tuple(side.block for side in sides)
    name = writer.describe(output.pointer, Descriptor(tuple(axis.size for axis in axes), strides, block))
    value = "{0}" if len(sides) == 2 else f"tl.reshape({{0}}, {block})"
    starts = ", ".join(side.start for side in sides)
    return statement(f"{name}.store([{starts}], {value})", output.value.to(output.dtype))
