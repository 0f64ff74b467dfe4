"""GEMMs that load by pointer through any index map, with optional split-K."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import dense_strides
from compiler.kernels.anchors.gemm import MOST_ACCUMULATORS, Gemm, widened_weight
from compiler.kernels.anchors.gemm_problem import TransposedConvolution
from compiler.kernels.anchors.variant import Knobs, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource, Parameter
from compiler.kernels.writer import COLUMN, ROW, Writer
from compiler.lowering import functions as fn
from compiler.lowering.index import Index, along
from compiler.lowering.memory import Guard
from compiler.lowering.value import Axis, Value

_SPLITS = (1, 2, 3, 4, 6, 8, 9, 12, 16, 24, 32)


class Pointers(Gemm):
    """`split` is the split-K factor: the number of programs that share one tile's sum."""

    name = "pointers"

    def space(self) -> Space | None:
        if not self.device.has_tensor_cores:
            return None
        problem, sums_floats = self.problem, self.problem.dtype.is_floating_point
        return {
            "block_m": powers_of_two(16, 256, problem.m),
            "block_n": powers_of_two(16, 256, problem.n),
            "block_k": powers_of_two(16, 256, problem.k),
            "warps": (1, 2, 4, 8),
            "stages": (1, 2, 3, 4, 5, 6, 8),
            "split": tuple(split for split in _SPLITS if split == 1 or (problem.k >= 64 * split and sums_floats)),
            "early_loads": (0, 1),
        } | ({"tf32": (0, 1)} if self.spec.tf32 and self.device.capability else {})

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space, problem, processors = self.space(), self.problem, self.device.processors
        assert space is not None
        depths = tuple(depth for depth in space["block_k"] if 64 <= depth * problem.dtype.itemsize <= 512)
        for blocks in itertools.product(space["block_m"], space["block_n"], depths or space["block_k"][-1:]):
            knobs = dict(zip(("block_m", "block_n", "block_k"), blocks, strict=True))
            area, tiles = self.accumulators(knobs), self.tiles(knobs)
            if area > MOST_ACCUMULATORS or (tiles > 16 * processors and area < min(4096, 64 * problem.n)):
                continue
            knobs |= {"warps": self.warps_for(knobs), "early_loads": int(area <= 4096)}
            knobs |= {"tf32": 1} if "tf32" in space else {}
            # A step that spans two taps of a filter computes each column's address separately.
            straddles = problem.run_length < problem.k and problem.run_length % knobs["block_k"]
            for split in (split for split in space["split"] if split == 1 or tiles * split <= 2 * processors):
                knobs = knobs | {"split": split}
                wanted = 6 if tiles * split <= processors else 4 if area <= 8192 else 3
                spare = self.device.shared_bytes - self.shared_bytes(knobs | {"stages": 0})
                fitting = spare // self.stage_bytes(knobs)
                knobs["stages"] = max(1, min(wanted, self.steps(knobs) + 1, fitting))
                yield self.cost(knobs) * (1.25 if straddles else 1), knobs

    def objection(self, knobs: Knobs) -> str | None:
        split = knobs["split"]
        if split > 1 and (split - 1) * self.steps(knobs) * knobs["block_k"] >= self.problem.k:
            return "a split-K part would have nothing to do"
        if split > 1 and self.tiles(knobs) * split > 8 * self.device.processors:
            return "there are enough tiles without split-K"
        return super().objection(knobs)

    def write(self, knobs: Knobs) -> list[KernelSource]:
        writer, problem = Writer(self.spec, self.device), self.problem
        split, block_k = knobs["split"], knobs["block_k"]
        writer.line(f"tile, part = program // {split}, program % {split}" if split > 1 else "tile = program")
        tile = self.locate(writer, knobs)
        batch, m, n = along(tile.batch), tile.rows[0].axis, tile.columns.axis
        k_left = writer.block_axis("k_left", block_k, block_k, None, ROW)
        k_right = writer.block_axis("k_right", block_k, block_k, None, COLUMN)
        stores = [output.stored() for output in self.epilogue(writer, tile)]
        self.start_totals(writer, knobs)
        writer.pdl_wait()
        if knobs["early_loads"]:
            writer.emit_loads(stores)
        with self._main_loop(writer, knobs, batch) as step:
            across, down = (along(step) * block_k + along(lane) for lane in (k_left, k_right))
            left = self.read(writer, problem.left(batch, along(m), across), across, m, k_left)
            rights = [self._right(writer, node, batch, down, k_right, n) for node in self.spec.anchors]
            self.accumulate(writer, knobs, left, rights)
        writer.pdl_trigger()
        with self._split_k_reduction(writer, knobs) if split > 1 else nullcontext():
            self.finish_totals(writer, knobs, tile)
            for store in stores:
                writer.emit(store)
        return [writer.finish(self.tiles(knobs) * split, knobs["warps"], knobs["stages"])]

    def _right(self, writer: Writer, anchor: Node, batch: Index, k: Index, lanes: Axis, n: Axis) -> Value:
        if (weight := anchor.operands[-1]).op == "input":
            return self.read(writer, self.problem.right(anchor, batch, k, along(n)), k, lanes, n)
        return widened_weight(writer, weight, k, (Guard(k, self.problem.k),), lanes, n).to(weight.dtype)

    def _skipping(self, knobs: Knobs) -> TransposedConvolution | None:
        """The problem, if its phases differ in their taps and the main loop can leave out those that one lacks."""
        problem = self.problem
        if isinstance(problem, TransposedConvolution) and problem.live_share < 1:
            return problem if knobs["split"] == 1 and problem.run_length % knobs["block_k"] == 0 else None
        return None

    def mean_steps(self, knobs: Knobs) -> float:
        return self.steps(knobs) * (problem.live_share if (problem := self._skipping(knobs)) else 1)

    @contextmanager
    def _main_loop(self, writer: Writer, knobs: Knobs, batch: Index) -> Iterator[Axis]:
        """Gives the number of each step along k."""
        split, steps = knobs["split"], self.steps(knobs)
        turns, step = str(steps), f"part * {steps} + turn" if split > 1 else "turn"
        if problem := self._skipping(knobs):
            # A phase with no taps takes one step, all masked.
            counts = [writer.emit(fn.maximum(taps.value(), 1)) for taps in problem.live_taps(batch)]
            counts.append(str(channel_steps := problem.run_length // knobs["block_k"]))
            places = [" // ".join(["turn", *counts[:dim:-1]]) + f" % {count}" for dim, count in enumerate(counts)]
            strides = dense_strides([*problem.window, channel_steps])
            turns, step = " * ".join(counts), " + ".join(map("{} * {}".format, places, strides))
        with writer.block(f"for turn in range({turns}):"):
            yield writer.scalar_axis("step", steps * split, step)

    @contextmanager
    def _split_k_reduction(self, writer: Writer, knobs: Knobs) -> Iterator[None]:
        """The last program to finish a tile adds up all its parts, in a fixed order so that it is deterministic."""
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
            for (total, start), part in itertools.product(totals.items(), range(split)):
                partial = f'tl.load(own + {part * area + start}, cache_modifier=".cg")'
                writer.line(f"{total} += {partial}" if part else f"{total} = {partial}")
            yield
            writer.line("tl.store(arrived + tile, 0)")
