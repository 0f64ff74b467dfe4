"""Flash attention: one kernel with an online softmax. The scores go through the same emitter as any epilogue."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch

from compiler.ir.graph import Node
from compiler.kernels.anchors.variant import LAUNCH_US, Knobs, Variant, ceil_div, next_power_of_two, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import KernelSource
from compiler.kernels.writer import COLUMN, ROW, Writer
from compiler.lowering.index import Index, Position, along, broadcast, unflatten
from compiler.lowering.memory import mask_for
from compiler.lowering.value import HALVES, TRITON_TYPES, Axis, Value, apply, typed, variable, where

_LOG2_E = math.log2(math.e)
_FLOPS_PER_US = 3.2e6  # One SM's, with the softmax in between.


def _head_pieces(size: int) -> list[tuple[int, int]]:
    """The start and block width of one or two pieces that cover a head with little padding: 40 is 32 and 16."""
    whole = max(16, next_power_of_two(size))
    rest = max(16, next_power_of_two(size - whole // 2))
    return [(0, whole // 2), (whole // 2, rest)] if whole >= 64 and rest < whole // 2 else [(0, whole)]


class Flash(Variant):
    name = "flash"

    def space(self) -> Space | None:
        if not self.device.has_tensor_cores:
            return None
        sizes = self.spec.sizes
        return {
            "block_m": powers_of_two(16, 256, sizes["m"]),
            "block_n": powers_of_two(16, 256, sizes["n"]),
            "warps": (1, 2, 4, 8),
            "stages": (1, 2, 3, 4),
        }

    def _padded(self, name: str) -> int:
        return sum(width for _, width in _head_pieces(self.spec.sizes[name]))

    def objection(self, knobs: Knobs) -> str | None:
        block_m, block_n, itemsize = knobs["block_m"], knobs["block_n"], self.spec.anchors[-1].dtype.itemsize
        depth, width = self._padded("k"), self._padded("width")
        if block_m * (block_n + width) > (192 if itemsize == 2 else 64) * 32 * knobs["warps"]:
            return "the scores would not fit in registers"
        if itemsize > 2 and block_m * block_n > 8 * 32 * knobs["warps"]:
            return "without tensor cores, its unrolled GEMMs would not fit in registers"
        if block_m * block_n < 128 * knobs["warps"]:
            return "most threads would be idle"
        if (block_m * depth + block_n * (depth + width) * knobs["stages"]) * itemsize > self.device.shared_bytes - 8192:
            return "its stages would not fit in shared memory"
        return "it has more stages than steps" if knobs["stages"] > max(1, self.spec.sizes["n"] // block_n) else None

    def proposals(self) -> Iterator[tuple[float, Knobs]]:
        space, sizes = self.space(), self.spec.sizes
        assert space is not None
        rate = _FLOPS_PER_US / (1 if self.spec.anchors[-1].dtype in HALVES else 16)
        for block_m, block_n, warps in itertools.product(space["block_m"], space["block_n"], (2, 4, 8)):
            steps = ceil_div(sizes["n"], block_n)
            queue = ceil_div(sizes["batch"] * ceil_div(sizes["m"], block_m), self.device.processors)
            speed = rate * (1 if block_m >= 16 * warps >= 64 else 0.6 if queue == 1 else 0.4)
            work = steps * 2 * block_m * block_n * (self._padded("k") + self._padded("width")) / speed
            crowding = 1 + 0.25 * (block_m * block_n > 64 * 32 * warps) + 0.1 * (warps != 4)
            cost = LAUNCH_US + max(queue * (work * crowding + 0.1 * steps + 0.3), self.memory_us + 0.1 * queue * work)
            for stages in (3, 2, 1):
                knobs = {"block_m": block_m, "block_n": block_n, "warps": warps, "stages": stages}
                if not self.objection(knobs):
                    yield cost, knobs
                    break

    def write(self, knobs: Knobs) -> list[KernelSource]:
        return [_Kernel(Writer(self.spec, self.device), knobs).write()]


class _Kernel:
    """A program takes a block of queries of one head, and walks the keys."""

    def __init__(self, writer: Writer, knobs: Knobs) -> None:
        self.writer, self.knobs, self.sizes = writer, knobs, writer.spec.sizes
        anchors = writer.spec.anchors
        self.result, self.is_handwritten = anchors[-1], len(anchors) > 1
        self.is_causal = bool(self.result.args.get("is_causal"))
        self.blocks = ceil_div(self.sizes["m"], knobs["block_m"])
        writer.line(f"m_start = program % {self.blocks} * {knobs['block_m']}")
        head = writer.scalar_axis("head", self.sizes["batch"], f"program // {self.blocks}")
        self.head, self.heads = head, unflatten(along(head), self.result.shape[:-2])
        self.m = writer.block_axis("m", self.sizes["m"], knobs["block_m"], "m_start", COLUMN)
        self.query_depths, self.key_depths = self._pieces("d_query", "k", ROW), self._pieces("d_key", "k", COLUMN)
        self.widths = self._pieces("d_value", "width", ROW)

    def _pieces(self, name: str, size: str, orientation: str) -> list[tuple[Axis, Index, int]]:
        """For each piece of a head: its axis, its place in the head, and its block's width."""
        pieces = []
        for number, (start, block) in enumerate(_head_pieces(self.sizes[size])):
            length = min(block, self.sizes[size] - start)
            axis = self.writer.block_axis(f"{name}{number}", length, block, None, orientation)
            pieces.append((axis, along(axis) + start, block))
        return pieces

    def write(self) -> KernelSource:
        writer, block_m, block_n, keys = self.writer, self.knobs["block_m"], self.knobs["block_n"], self.sizes["n"]
        writer.pdl_wait()
        query = writer.spec.anchors[0].source
        queries = [
            self._tile(query, (along(self.m), depth), {self.m: block_m, axis: block})
            for axis, depth, block in self.query_depths
        ]
        writer.line(f'peak = tl.full(({block_m}, 1), float("-inf"), tl.float32)')
        writer.line(f"weight = tl.zeros(({block_m}, 1), tl.float32)")
        for number, (_, _, block) in enumerate(self.widths):
            writer.line(f"total{number} = tl.zeros(({block_m}, {block}), tl.float32)")
        whole = keys // block_n
        if self.is_causal:
            with writer.block(f"for step in range(tl.cdiv(tl.minimum(m_start + {block_m}, {keys}), {block_n})):"):
                self._visit_keys(queries, f"step * {block_n}", keys)
        else:  # Only the last block can reach past the keys, so only it pays for a mask.
            if whole:
                with writer.block(f"for step in range({whole}):"):
                    self._visit_keys(queries, f"step * {block_n}", whole * block_n)
            if keys % block_n:
                self._visit_keys(queries, str(whole * block_n), keys)
        writer.pdl_trigger()
        # A fully masked row is NaN in handwritten attention, and zero in SDPA.
        writer.line("scale = 1 / weight" if self.is_handwritten else "scale = tl.where(weight == 0, 0, 1 / weight)")
        for number, (axis, column, _) in enumerate(self.widths):
            writer.line(f"result{number} = total{number} * scale")
            result = variable(f"result{number}", torch.float32, [self.head, self.m, axis])
            writer.place({self.result: (*self.heads, along(self.m), column)}, {self.result: result})
            writer.store_outputs()
        return writer.finish(self.sizes["batch"] * self.blocks, self.knobs["warps"], self.knobs["stages"])

    def _head_of(self, operand: Node) -> Position:
        """The operand's head for this program. With grouped-query attention, several query heads share one."""
        sizes = zip(self.heads, self.result.shape, operand.shape[:-2], strict=False)
        return tuple(index // (ours // theirs) for index, ours, theirs in sizes)

    def _tile(self, operand: Node, position: Position, blocks: dict[Axis, int]) -> str:
        """Emits an operand of `tl.dot`, broadcast to the full tile and zero outside the tensor."""
        value = self.writer.evaluator.value(operand, (*self._head_of(operand), *position))
        tile = value.to(operand.dtype)
        if tile.role != "load" or not set(blocks) <= tile.axes:
            inside = mask_for((), frozenset(blocks))
            tile = (where(inside, value, 0) if inside else typed(value)).to(operand.dtype)
            tile = apply(f"tl.broadcast_to({{0}}, {tuple(blocks.values())})", tile)
        return self.writer.emit(tile)

    def _visit_keys(self, queries: list[str], start: str, end: int) -> None:
        writer, block_n = self.writer, self.knobs["block_n"]
        n, n_value = (writer.block_axis(writer.fresh_name("n"), end, block_n, start, side) for side in (ROW, COLUMN))
        precision = "" if self.result.dtype in HALVES else ', input_precision="ieee"'
        name = writer.fresh_name("scores")
        for number, (query, (axis, depth, block)) in enumerate(zip(queries, self.key_depths, strict=True)):
            if self.is_handwritten:
                key = self._tile(writer.spec.anchors[0].operands[1], (depth, along(n)), {axis: block, n: block_n})
            else:
                key = self._tile(self.result.args["key"], (along(n), depth), {axis: block, n: block_n})
            writer.line(f"{name} = tl.dot({query}, {key}{f', {name}' if number else ''}{precision})")
        scores, factor = self._modified(variable(name, torch.float32, [self.head, self.m, n]), n)
        if inside := mask_for((), frozenset([n])):
            scores = where(inside, scores, -math.inf)
        self._update_softmax(writer.emit(scores), factor)
        weights = writer.fresh_name("weights")
        writer.line(f"{weights} = raised.to(tl.{TRITON_TYPES[self.result.dtype]})")
        values = self.result.operands[1] if self.is_handwritten else self.result.args["value"]
        for number, (axis, column, block) in enumerate(self.widths):
            tile = self._tile(values, (along(n_value), column), {n_value: block_n, axis: block})
            writer.line(f"total{number} = tl.dot({weights}, {tile}, total{number} * fade{precision})")

    def _modified(self, scores: Value, n: Axis) -> tuple[Value, float]:
        """The scores after bias and mask, and a positive scale that is still to be applied to them."""
        writer, position = self.writer, (*self.heads, along(self.m), along(n))
        if self.is_handwritten:
            first, softmax, _ = writer.spec.anchors
            writer.place({first: position}, {first: scores})
            return writer.evaluator.value(softmax.source, ()), 1.0
        mask, scale = self.result.args["mask"], self.result.args["scale"]
        scale = self.sizes["k"] ** -0.5 if scale is None else scale
        if scale <= 0 or (mask and mask.dtype != torch.bool):
            scores, scale = scores * scale, 1.0
        if mask:
            entry = writer.evaluator.value(mask, broadcast(position, mask.shape))
            scores = where(entry, scores, -math.inf) if mask.dtype == torch.bool else scores + entry.to(torch.float32)
        if self.is_causal:
            scores = where(along(self.m).value() >= along(n).value(), scores, -math.inf)
        return scores, scale

    def _update_softmax(self, scores: str, factor: float) -> None:
        """`raised` are this block's weights, `weight` the sum of all so far, and `fade` rescales the earlier ones."""
        line, mask = self.writer.line, self.result.args.get("mask")
        line(f"new_peak = tl.maximum(peak, tl.max({scores}, 1, keep_dims=True))")
        line('shift = tl.where(new_peak == float("-inf"), 0, new_peak)')
        if self.result.dtype not in HALVES:
            exponent = f"({scores} - shift) * {factor}"
            line(f"raised, fade = libdevice.exp({exponent}), libdevice.exp((peak - shift) * {factor})")
        else:
            factor *= _LOG2_E
            # One FMA is quicker, but would overflow on a mask made of the lowest float.
            may_be_huge = self.is_handwritten or (mask and mask.dtype != torch.bool)
            exponent = f"({scores} - shift) * {factor}" if may_be_huge else f"{scores} * {factor} - shift * {factor}"
            line(f"raised, fade = tl.exp2({exponent}), tl.exp2((peak - shift) * {factor})")
        line("peak, weight = new_peak, weight * fade + tl.sum(raised, 1, keep_dims=True)")
