"""Flash attention for a few queries and many keys, as in a decoding step: several programs share one head's keys."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from compiler.ir.attention_op import MASK_TILE
from compiler.ir.layout import ceil_div, next_power_of_two
from compiler.kernels.anchors.attention import Flash, FlashTf32x3
from compiler.kernels.anchors.flash_kernel import WIDEST_PIECE, FlashKernel
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource, Parameter
from compiler.kernels.writer import COLUMN, ROW, Writer
from compiler.lowering.index import ZERO, broadcast

_FEW_QUERIES = 16
_LEAST_SHARE = 256  # Keys for one program. Adding up parts takes about as long as visiting that many.
_MOST_PARTS = 16
_FILLED_SHARE = 0.6  # Of a cache, as a guess.


class FlashSplit(Flash):
    """`split` is the most programs for one head. As many take part as the keys in range have work for."""

    name = "flash_split"

    @property
    def has_range(self) -> bool:
        return "last_key" in self.spec.anchors[-1].args

    def space(self) -> Space | None:
        sizes, args, space = self.spec.sizes, self.spec.anchors[-1].args, super().space()
        if space is None or args.get("is_causal") or "tile_order" in args or sizes["width"] > WIDEST_PIECE:
            return None
        if not self.has_range and (sizes["m"] > _FEW_QUERIES or sizes["n"] <= _LEAST_SHARE):
            return None
        splits = powers_of_two(1, _MOST_PARTS, ceil_div(sizes["n"], _LEAST_SHARE))
        blocks = {
            "block_m": powers_of_two(16, MASK_TILE, sizes["m"])[-1:],
            "block_n": powers_of_two(16, 128, sizes["n"]),
        }
        return {**space, **blocks, "split": splits}

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space, sizes = self.space(), self.spec.sizes
        assert space is not None
        share = _FILLED_SHARE if self.has_range else 1
        wanted = min(next_power_of_two(ceil_div(2 * self.device.processors, sizes["batch"])), space["split"][-1])
        for (_, knobs), split in itertools.product(super().proposals(), space["split"]):
            whole_us = self.cost(knobs["block_m"], knobs["block_n"], knobs["warps"]) - LAUNCH_US
            idle = self.device.processors / sizes["batch"]
            busy_us = max(whole_us / min(split, max(idle, 1)), self.memory_us) + 0.01 * whole_us
            misfit = 1 + 0.02 * abs(split.bit_length() - wanted.bit_length())
            yield (LAUNCH_US + share * busy_us) * misfit, {**knobs, "split": split}

    def write(self, knobs: Knobs) -> list[KernelSource]:
        return [SplitKernel(Writer(self.spec, self.device), knobs).write()]


class FlashSplitTf32x3(FlashSplit, FlashTf32x3):
    name = "flash_split_tf32x3"

    def write(self, knobs: Knobs) -> list[KernelSource]:
        return [SplitKernel(Writer(self.spec, self.device), knobs, splits=True).write()]


class SplitKernel(FlashKernel):
    def _locate(self) -> str:
        self.writer.line(f"m_start, part = 0, program % {self.knobs['split']}")
        return f"program // {self.knobs['split']}"

    def write(self) -> KernelSource:
        writer, split, block_n = self.writer, self.knobs["split"], self.knobs["block_n"]
        writer.pdl_wait()
        writer.pdl_trigger()  # The GPU is far from full, so the next kernel may as well load its weights.
        self._begin()
        self._find_range()
        writer.line(f"share = tl.maximum(tl.cdiv(end - first, {split}), {ceil_div(_LEAST_SHARE, block_n)})")
        writer.line("start = first + part * share")
        with writer.block("for step in range(start, tl.minimum(start + share, end)):"):
            self._visit_keys(f"step * {block_n}", is_ragged=self.sizes["n"] % block_n != 0)
        writer.line("is_last = part == 0")
        if split > 1:
            writer.line("parts = tl.cdiv(end - first, share)")
            with writer.block("if (parts > 1) & (part < parts):"):
                self._add_up_parts()
        with writer.block("if is_last:"):
            self._store_results()
        return writer.finish(self.sizes["batch"] * split, self.knobs["warps"], self.knobs["stages"])

    def _find_range(self) -> None:
        """Emits `first` and `end`, in blocks. A mask that hides every key may still average over them all."""
        writer, args, block_n = self.writer, self.result.args, self.knobs["block_n"]
        blocks = ceil_div(self.sizes["n"], block_n)
        if "last_key" not in args:
            writer.line(f"first, end = 0, {blocks}")
            return
        position = broadcast((*self.heads, ZERO, ZERO), args["last_key"].shape)
        first, last = (
            writer.emit(writer.evaluator.value(args[name], position).to(torch.int32))
            for name in ("first_key", "last_key")
        )
        writer.line(f"first = tl.where({last} < 0, 0, {first} // {block_n})")
        writer.line(f"end = tl.where({last} < 0, {blocks}, {last} // {block_n} + 1)")

    def _add_up_parts(self) -> None:
        """The last program to arrive does so, in a fixed order so that it is deterministic."""
        writer, line, split, block_m = self.writer, self.writer.line, self.knobs["split"], self.knobs["block_m"]
        totals = {f"total{number}": piece.block for number, piece in enumerate(self.widths)}
        widths = {**totals, "peak": 1, "weight": 1}
        size, heads = block_m * sum(widths.values()), self.sizes["batch"]
        writer.parameters["partials"] = Parameter("partials", "scratch", heads * split * size, torch.float32)
        writer.parameters["arrived"] = Parameter("arrived", "counters", heads, torch.int32)
        line(f"owner, queries = program // {split}, tl.arange(0, {block_m}){COLUMN}")
        line(f"is_query = queries < {self.sizes['m']}")
        starts = itertools.accumulate((block_m * width for width in widths.values()), initial=0)
        for (name, width), start in zip(widths.items(), starts, strict=False):
            lanes = f"{start} + queries * {width} + tl.arange(0, {width}){ROW}"
            line(f"{name}_at = partials + owner * {split * size} + ({lanes})")
            line(f"tl.store({name}_at + part * {size}, {name}, is_query)")
        line("tl.debug_barrier()")
        line("is_last = tl.atomic_add(arrived + owner, 1) == parts - 1")

        def partial(name: str, part: int, other: str) -> str:
            return (
                f'tl.load({name}_at + {part * size}, is_query & (parts > {part}), other={other}, cache_modifier=".cg")'
            )

        with writer.block("if is_last:"):
            for part in range(split):
                line(f"peak_{part} = " + partial("peak", part, 'float("-inf")'))
                line(f"highest = {f'tl.maximum(highest, peak_{part})' if part else 'peak_0'}")
            line('highest = tl.where(highest == float("-inf"), 0, highest)')
            for part in range(split):
                line(f"fade_{part} = libdevice.exp((peak_{part} - highest) * {self.factor})")
                for name in (*totals, "weight"):
                    line(f"{name} {'+=' if part else '='} {partial(name, part, '0')} * fade_{part}")
            line("tl.store(arrived + owner, 0)")
