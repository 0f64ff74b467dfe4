"""GEMVs on packed int4, which must spend about three instructions on a weight to keep up with memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import ceil_div
from compiler.ir.narrow_ops import GROUP, GROUP_WORDS, INT4_ZERO, NIBBLES, UNPACK_INT4
from compiler.kernels.anchors.gemv import Gemv, masked_left
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs
from compiler.kernels.candidate import Space
from compiler.kernels.writer import ROW, Writer
from compiler.lowering.index import Index, along, weighted_sum
from compiler.lowering.memory import load
from compiler.lowering.value import Axis, Value, apply

_VECTOR = 4  # Words in one load. They share a scale.
_MOST_WORDS = 64  # In a thread's registers at one step.
_TURNS = (1, 2, 3, 4, 6, 7, 8, 12, 14, 16, 32)
_WARPS_AN_SM = 12  # As many as its registers hold.
_TWO_TO_23 = 0x4B000000  # As a float's bits. Its last bit counts one, so a code that is or-ed in is added.


class GemvInt4(Gemv):
    """A thread loads four words of each row, sums their 32 products and scales the sum.

    A program takes `turns` blocks of rows in a loop, loading the next while it sums one. So it widens the activation
    once for all, and its code is short enough to stay in the instruction cache.
    """

    name = "gemv_int4"

    def space(self) -> Space | None:
        space = super().space()
        if space is None or not all(map(_packed, self.spec.anchors)):
            return None
        depths = tuple(depth for depth in space["block_k"] if depth >= GROUP)
        return {**space, "block_k": depths, "turns": _TURNS} if depths else None

    def step_bytes(self, knobs: Knobs) -> int:
        return knobs["block_n"] * knobs["block_k"] // 2 * max(map(len, self.lanes))

    def objection(self, knobs: Knobs) -> str | None:
        words, turns = self.step_bytes(knobs) // 4 * self.spec.sizes["m"], knobs["turns"]
        held = words if turns == 1 else 2 * words * ceil_div(self.spec.sizes["k"], knobs["block_k"])
        if held > _MOST_WORDS * 32 * knobs["warps"]:
            return "the weights would not fit in registers"
        if turns > 1 and any(anchor.shape[1] % (knobs["block_n"] * turns) for anchor in self.spec.anchors):
            return "the last program would have fewer turns"
        if turns > 1 and self.spec.sizes["k"] * self.spec.sizes["m"] > _MOST_WORDS * 32 * knobs["warps"]:
            return "the activation would not fit in registers"
        return "most threads would be idle" if knobs["warps"] > 1 and words < 32 * knobs["warps"] * _VECTOR else None

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space, depth = self.space(), self.spec.sizes["k"]
        assert space is not None
        names = ("block_n", "block_k", "warps", "turns")
        for values in itertools.product(*(space[name] for name in names)):
            knobs = dict(zip(names, values, strict=True)) | {"early": 1}
            block_k, warps, steps = knobs["block_k"], knobs["warps"], ceil_div(depth, knobs["block_k"])
            if block_k != 32 * warps * _VECTOR * NIBBLES and block_k != space["block_k"][-1]:
                continue  # Where the threads span k, each widens a piece of the row once for all its outputs.
            programs = sum(self.programs(lane, knobs) for lane in self.lanes)
            waves = programs / (self.device.processors * max(_WARPS_AN_SM // warps, 1))
            misfit = 2 * abs(math.log2(block_k / (32 * warps * _VECTOR * NIBBLES))) + 0.3 * abs(math.log2(warps / 4))
            misfit += abs(math.log2(steps * self.step_bytes(knobs) / (32 * warps * 72))) + 3 * (
                steps * block_k / depth - 1
            )
            misfit += 4 * (math.ceil(waves) / waves - 1) + 0.5 * math.log2(math.ceil(waves))
            yield 0.5 * (LAUNCH_US + self.memory_us) * (1 + 0.01 * misfit), knobs

    def steps(self, writer: Writer, knobs: Knobs) -> dict[int, Axis]:
        """Each axis counts words."""
        count, block = self.spec.sizes["k"] // NIBBLES, knobs["block_k"] // NIBBLES
        self._vectors: dict[Axis, Axis] = {}
        steps = {}
        for start in range(0, count, block):
            size = min(block, count - start)
            steps[start] = words = writer.block_axis(writer.fresh_name("word"), size, block, None, ROW)
            self._vectors[words] = writer.block_axis(
                writer.fresh_name("vector"), size // _VECTOR, block // _VECTOR, None, ROW
            )
        return steps

    def left(self, writer: Writer, anchor: Node, row: Index, k: Axis, start: int) -> list[Value]:
        word = along(k) + start
        first = word // GROUP_WORDS * GROUP + word % GROUP_WORDS
        pieces = (masked_left(writer, anchor, (row, first + at * GROUP_WORDS), k) for at in range(NIBBLES))
        return [piece * 16.0 ** -(at % 4) for at, piece in enumerate(pieces)]

    def weight(self, writer: Writer, anchor: Node, n: Axis, k: Axis, start: int) -> list[Value]:
        (words, scales), vector, pointers = (
            anchor.operands[-1].source.operands,
            self._vectors[k],
            writer.evaluator.pointers,
        )
        group = (along(vector) * _VECTOR + start) // GROUP_WORDS
        at_word = weighted_sum((along(n), along(k) + start), words.type.strides)
        at_scale = weighted_sum((along(n), group), scales.type.strides)
        return [
            load(pointers[words], words.dtype, at_word, (), (n, k)),
            load(pointers[scales], scales.dtype, at_scale, (), (n, vector)),
        ]

    def products(self, weight: list[Value], left: list[Value], knobs: Knobs) -> Value:
        """A code stays where it is in its half word, and its piece of the row is divided to match."""
        (words, scales), total = weight, None
        # Were it a literal too, the two masks would take two instructions.
        base = Value(f"tl.num_programs(1) * {_TWO_TO_23}", (), torch.int32)
        for nibble, piece in enumerate(left):
            half, place = apply("{0} >> 16", words) if nibble >= 4 else words, 16 ** (nibble % 4)
            bits = apply("{0}.to(tl.float32, bitcast=True)", half & 15 * place | base, dtype=torch.float32)
            product = (bits - float(2**23 + INT4_ZERO * place)) * piece
            total = product if total is None else total + product
        assert total is not None
        shape = knobs["block_n"], knobs["block_k"] // NIBBLES // _VECTOR, _VECTOR
        return apply(f"tl.sum(tl.reshape({{0}}, {shape}), 2) * {{1}}", total, scales)

    def finished(self, total: str, weight: list[Value], writer: Writer) -> str:
        return super().finished(total, weight[:1], writer)


def _packed(anchor: Node) -> bool:
    weight = anchor.operands[-1]
    if weight.op != "aten.permute.default" or weight.source.op != UNPACK_INT4:
        return False
    return all(each.op == "input" for each in weight.source.operands)
