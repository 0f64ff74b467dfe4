"""Writes flash attention: one kernel with an online softmax. The scores go through the same emitter as any epilogue."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from compiler.fusion.spec import KernelSpec
from compiler.ir.attention_op import EMPTY, MASK_TILE, MIXED, SHORT_SEQUENCE, hiding_depth
from compiler.ir.graph import Node
from compiler.ir.layout import ceil_div, next_power_of_two
from compiler.kernels.anchors.flash_tf32x3 import dot_tf32x3, split_tf32
from compiler.kernels.anchors.flash_tma import HeadMatrix, head_matrix
from compiler.kernels.anchors.variant import Knobs
from compiler.kernels.source import KernelSource
from compiler.kernels.writer import COLUMN, ROW, Writer
from compiler.lowering.epilogue_index import propagate_all
from compiler.lowering.index import ZERO, Index, Position, along, broadcast, unflatten
from compiler.lowering.memory import mask_for
from compiler.lowering.value import HALVES, TRITON_TYPES, Axis, Value, variable, where
from compiler.passes.handwritten import Masking, find_attention, masking_of

WIDEST_PIECE = 256
"""Wider keys are multiplied in pieces. Wider values are cut into slabs, and each program computes one."""

_LOG2_E = math.log2(math.e)
_CACHED_BYTES = 24 << 20  # The keys and values that may be in use at once, and still stay in L2.


class Piece(NamedTuple):
    """A part of a head."""

    axis: Axis
    place: Index
    start: str
    block: int


def head_pieces(size: int) -> list[tuple[int, int]]:
    """The start and block width of one or two pieces that cover a head with little padding: 40 is 32 and 16."""
    whole = max(16, next_power_of_two(size))
    rest = max(16, next_power_of_two(size - whole // 2))
    is_split = whole > WIDEST_PIECE or (whole >= 64 and rest < whole // 2)
    return [(0, whole // 2), (whole // 2, rest)] if is_split else [(0, whole)]


def keys_and_values(spec: KernelSpec) -> tuple[Node, Node]:
    """Handwritten attention has its keys transposed."""
    first, last = spec.anchors[0], spec.anchors[-1]
    return (last.args["key"], last.args["value"]) if first is last else (first.operands[1], last.operands[1])


def head_matrices(spec: KernelSpec) -> tuple[HeadMatrix, HeadMatrix] | None:
    """The keys and the values, if TMA can load both."""
    result, (key, value) = spec.anchors[-1], keys_and_values(spec)
    heads = unflatten(along(Axis("head", spec.sizes["batch"], is_block=False)), result.shape[:-2])
    keys = head_matrix(key, _head_of(key, result, heads), len(spec.anchors) > 1)
    values = head_matrix(value, _head_of(value, result, heads), False)
    return (keys, values) if keys and values else None


def _head_of(operand: Node, result: Node, heads: Position) -> Position:
    """The operand's head for a program. With grouped-query attention, several query heads share one."""
    sizes = zip(heads, result.shape, operand.shape[:-2], strict=False)
    return tuple(index // (ours // theirs) for index, ours, theirs in sizes)


def _masking(spec: KernelSpec) -> Masking:
    [match] = find_attention(spec.graph, spec.anchors[-1].type.device)
    masking = masking_of(match)
    assert masking is not None
    return masking


class FlashKernel:
    """A program takes a block of queries of one head, and walks the keys."""

    def __init__(self, writer: Writer, knobs: Knobs, *, uses_tma: bool = False, splits: bool = False) -> None:
        self.writer, self.knobs, self.sizes, self.splits = writer, knobs, writer.spec.sizes, splits
        anchors = writer.spec.anchors
        self.result, self.is_handwritten = anchors[-1], len(anchors) > 1
        self.mask, self.is_causal = self.result.args.get("mask"), bool(self.result.args.get("is_causal"))
        self.is_additive = self.mask is not None and self.mask.dtype != torch.bool
        self.order = self.result.args.get("tile_order")
        self.masking = _masking(writer.spec) if self.is_handwritten and self.order else None
        scale = 1.0 if self.is_handwritten else self.result.args["scale"]
        self.scale = self.sizes["k"] ** -0.5 if scale is None else scale
        self.factor = 1.0
        """The part of the scale that `peak` still lacks."""
        self.matrices = head_matrices(writer.spec) if uses_tma else None
        self.blocks = ceil_div(self.sizes["m"], knobs["block_m"])
        self.slabs = ceil_div(self.sizes["width"], WIDEST_PIECE)
        self.head = writer.scalar_axis("head", self.sizes["batch"], self._locate())
        self.heads = unflatten(along(self.head), self.result.shape[:-2])
        self.m = writer.block_axis("m", self.sizes["m"], knobs["block_m"], "m_start", COLUMN)
        self.query_depths, self.key_depths = self._pieces("d_query", "k", ROW), self._pieces("d_key", "k", COLUMN)
        self.widths = self._pieces("d_value", "width", ROW) if self.slabs == 1 else [self._slab()]

    def _locate(self) -> str:
        """Emits `m_start`, and gives the program's head."""
        sizes, blocks, block_m = self.sizes, self.blocks, self.knobs["block_m"]
        program = "program" if self.slabs == 1 else f"program // {self.slabs}"
        if sizes["n"] <= SHORT_SEQUENCE or not (self.is_causal or self.order):
            self.writer.line(f"m_start = {program} % {blocks} * {block_m}")
            return f"{program} // {blocks}"
        # The last queries tend to see the most keys, so they go first: for as many heads at a time as L2 holds.
        fitting = _CACHED_BYTES // (sizes["n"] * (sizes["k"] + sizes["width"]) * self.result.dtype.itemsize)
        heads = max(count for count in range(1, max(1, fitting) + 1) if sizes["batch"] % count == 0)
        self.writer.line(f"m_start = ({blocks - 1} - {program} // {heads} % {blocks}) * {block_m}")
        return f"{program} // {heads * blocks} * {heads} + {program} % {heads}"

    def _pieces(self, name: str, size: str, orientation: str) -> list[Piece]:
        pieces = []
        for number, (start, block) in enumerate(head_pieces(self.sizes[size])):
            length = min(block, self.sizes[size] - start)
            axis = self.writer.block_axis(f"{name}{number}", length, block, None, orientation)
            pieces.append(Piece(axis, along(axis) + start, str(start), block))
        return pieces

    def _slab(self) -> Piece:
        start = f"program % {self.slabs} * {WIDEST_PIECE}"
        axis = self.writer.block_axis("d_value", self.sizes["width"], WIDEST_PIECE, start, ROW)
        return Piece(axis, along(axis), start, WIDEST_PIECE)

    def write(self) -> KernelSource:
        writer = self.writer
        writer.pdl_wait()
        self._begin()
        (self._walk_listed if self.order else self._walk_past if self.is_causal else self._walk_all)()
        writer.pdl_trigger()
        self._store_results()
        return writer.finish(self.sizes["batch"] * self.blocks * self.slabs, self.knobs["warps"], self.knobs["stages"])

    def _begin(self) -> None:
        """Loads the queries, and starts the online softmax."""
        writer, block_m = self.writer, self.knobs["block_m"]
        query = writer.spec.anchors[0].source
        self.queries = [
            self._tile(query, (along(self.m), piece.place), {self.m: block_m, piece.axis: piece.block})
            for piece in self.query_depths
        ]
        self.split_queries = [split_tf32(writer, tile) for tile in self.queries if self.splits]
        writer.line(f'peak = tl.full(({block_m}, 1), float("-inf"), tl.float32)')
        writer.line(f"weight = tl.zeros(({block_m}, 1), tl.float32)")
        for number, piece in enumerate(self.widths):
            writer.line(f"total{number} = tl.zeros(({block_m}, {piece.block}), tl.float32)")

    def _store_results(self) -> None:
        writer = self.writer
        # A fully masked row is NaN in handwritten attention, and zero in SDPA.
        writer.line("scale = 1 / weight" if self.is_handwritten else "scale = tl.where(weight == 0, 0, 1 / weight)")
        for number, piece in enumerate(self.widths):
            writer.line(f"result{number} = total{number} * scale")
            result = variable(f"result{number}", torch.float32, [self.head, self.m, piece.axis])
            writer.place({self.result: (*self.heads, along(self.m), piece.place)}, {self.result: result})
            writer.store_outputs()

    def _walk_all(self) -> None:
        """Only the last block can reach past the keys, so only it pays for a mask."""
        keys, block_n = self.sizes["n"], self.knobs["block_n"]
        if whole := keys // block_n:
            with self.writer.block(f"for step in range({whole}):"):
                self._visit_keys(f"step * {block_n}", is_ragged=False)
        if keys % block_n:
            self._visit_keys(str(whole * block_n), is_ragged=True)

    def _walk_past(self) -> None:
        """Only the blocks on the diagonal pay for the causal mask, unless there are too few for a second loop."""
        keys, block_m, block_n = self.sizes["n"], self.knobs["block_m"], self.knobs["block_n"]
        steps = f"tl.cdiv(tl.minimum(m_start + {block_m}, {keys}), {block_n})"
        if keys > SHORT_SEQUENCE and not self.mask:
            self.writer.line(f"diagonal = tl.minimum(m_start, {keys}) // {block_n}")
            with self.writer.block("for step in range(diagonal):"):
                self._visit_keys(f"step * {block_n}", is_ragged=False, is_masked=False)
            steps = f"diagonal, {steps}"
        with self.writer.block(f"for step in range({steps}):"):
            self._visit_keys(f"step * {block_n}", is_ragged=keys % block_n != 0)

    def _walk_listed(self) -> None:
        """Visits the mask's full tiles without reading it, and then its mixed ones."""
        assert self.order is not None
        writer, count, block_n = self.writer, self.order.shape[-1], self.knobs["block_n"]
        row = (*self._mask_heads(), along(writer.scalar_axis("tile_row", self.sizes["m"], f"m_start // {MASK_TILE}")))

        def code(place: Axis) -> Value:
            assert self.order is not None
            return writer.evaluator.value(self.order, broadcast((*row, along(place)), self.order.shape)).to(torch.int32)

        places = writer.block_axis("places", count, next_power_of_two(count), None)
        inside = mask_for((), frozenset([places]))
        codes = writer.emit(where(inside, code(places), EMPTY * count) if inside else code(places))
        self._check_scores()
        writer.line(f"full = tl.where(may_skip, tl.sum(({codes} < {MIXED * count}).to(tl.int32)), 0)")
        writer.line(f"seen = tl.where(may_skip, tl.sum(({codes} < {EMPTY * count}).to(tl.int32)), {count})")
        parts = MASK_TILE // block_n
        for is_masked, steps in ((False, f"full * {parts}"), (True, f"full * {parts}, seen * {parts}")):
            if is_masked and self.is_additive and self.scale > 0:
                writer.line(f"peak *= {self.scale}")  # From here on, scores are scaled before they are compared.
            loop = f"range({steps})"
            reads_floats = is_masked and (self.is_additive or self.is_handwritten)
            if reads_floats and self.sizes["k"] > 64:  # With more, one program would fill an SM.
                loop = f"tl.range({steps}, num_stages={min(2, self.knobs['stages'])})"
            with writer.block(f"for step in {loop}:"):
                tile = writer.emit(code(writer.scalar_axis(writer.fresh_name("place"), count, f"step // {parts}")))
                writer.line(f"n_start = {tile} % {count} * {MASK_TILE} + step % {parts} * {block_n}")
                self._visit_keys("n_start", is_masked and self.sizes["n"] % MASK_TILE != 0, is_masked)

    def _mask_heads(self) -> Position:
        """The program's head as the mask counts it. A GEMM has the batch and the heads in one dimension."""
        if not self.masking:
            return self.heads
        spec = self.writer.spec
        positions = propagate_all(spec.graph.nodes, {spec.anchors[0]: (*self.heads, ZERO, ZERO)}, None)
        return positions[self.masking.masks[0].node][:-2]

    def _check_scores(self) -> None:
        """Emits `may_skip`. In eager a hidden key still counts if its score is huge, or if anything is not finite."""
        depth = self.masking.depth if self.masking else hiding_depth(self.result.args["mask"].dtype)
        writer, norms = self.writer, self.result.args["key_norms"]
        tokens = writer.block_axis("tokens", norms.shape[-2], next_power_of_two(norms.shape[-2]), None)
        norm = writer.evaluator.value(norms, (*_head_of(norms, self.result, self.heads), along(tokens), ZERO))
        largest = writer.emit(where(norm.equals(norm), norm, math.inf))
        largest = f"tl.max({largest})" if tokens.size > 1 else largest
        squares = " + ".join(f"tl.sum({tile}.to(tl.float32) * {tile}.to(tl.float32), 1)" for tile in self.queries)
        writer.line(f"bound = tl.sqrt({squares}) * {largest} * {abs(self.scale)}")
        writer.line(f"may_skip = tl.min((bound < {depth / 4}).to(tl.int32)) > 0")

    def _tile(self, operand: Node, position: Position, blocks: dict[Axis, int]) -> str:
        return self.writer.dot_operand(operand, (*_head_of(operand, self.result, self.heads), *position), blocks)

    def _keys(self, n: Axis, start: str, piece: Piece) -> str:
        """Transposed, as the first product needs them."""
        block_n = self.knobs["block_n"]
        if self.matrices:
            return f"tl.trans({self.matrices[0].load(self.writer, (start, piece.start), (block_n, piece.block))})"
        position = (piece.place, along(n)) if self.is_handwritten else (along(n), piece.place)
        return self._tile(keys_and_values(self.writer.spec)[0], position, {piece.axis: piece.block, n: block_n})

    def _values(self, n: Axis, start: str, piece: Piece) -> str:
        block_n = self.knobs["block_n"]
        if self.matrices:
            return self.matrices[1].load(self.writer, (start, piece.start), (block_n, piece.block))
        blocks = {n: block_n, piece.axis: piece.block}
        return self._tile(keys_and_values(self.writer.spec)[1], (along(n), piece.place), blocks)

    def _visit_keys(self, start: str, is_ragged: bool, is_masked: bool = True) -> None:
        writer, block_n, keys = self.writer, self.knobs["block_n"], self.sizes["n"]
        end = keys if is_ragged else keys - keys % block_n
        n, n_value = (
            replace(writer.block_axis(writer.fresh_name("n"), end, block_n, start, side), is_ragged=is_ragged)
            for side in (ROW, COLUMN)
        )
        precision = "" if self.result.dtype in HALVES else ', input_precision="ieee"'
        name = writer.fresh_name("scores")
        for number, piece in enumerate(self.key_depths):
            key = self._keys(n, start, piece)
            if self.splits:
                product = dot_tf32x3(self.split_queries[number], split_tf32(writer, key))
                writer.line(f"{name} {'+=' if number else '='} {product}")
            else:
                writer.line(f"{name} = tl.dot({self.queries[number]}, {key}{f', {name}' if number else ''}{precision})")
        scores, self.factor = self._modified(variable(name, torch.float32, [self.head, self.m, n]), n, is_masked)
        if inside := mask_for((), frozenset([n])):
            scores = where(inside, scores, -math.inf)
        may_be_huge = self.is_handwritten or (is_masked and self.is_additive)
        self._update_softmax(writer.emit(scores), self.factor, may_be_huge)
        weights = writer.fresh_name("weights")
        writer.line(f"{weights} = raised.to(tl.{TRITON_TYPES[self.result.dtype]})")
        split_weights = split_tf32(writer, weights, is_bounded=True) if self.splits else None
        for number, piece in enumerate(self.widths):
            tile = self._values(n_value, start, piece)
            if split_weights:  # Summed outside the tensor cores, whose truncation would add up over the keys.
                product = dot_tf32x3(split_weights, split_tf32(writer, tile))
                writer.line(f"total{number} = total{number} * fade + {product}")
            else:
                writer.line(f"total{number} = tl.dot({weights}, {tile}, total{number} * fade{precision})")

    def _modified(self, scores: Value, n: Axis, is_masked: bool) -> tuple[Value, float]:
        """The scores after bias and mask, and a positive scale that is still to be applied to them."""
        writer, position = self.writer, (*self.heads, along(self.m), along(n))
        if self.is_handwritten:
            first, softmax, _ = writer.spec.anchors
            writer.place({first: position}, {first: scores})
            for step in self.masking.masks if self.masking and not is_masked else ():
                writer.evaluator.provide(step.node, writer.evaluator.value(step.scores, ()))
            return writer.evaluator.value(softmax.source, ()), 1.0
        mask, scale = self.mask if is_masked else None, self.scale
        if scale <= 0 or (mask and self.is_additive):
            scores, scale = scores * scale, 1.0
        if mask:
            entry = writer.evaluator.value(mask, broadcast(position, mask.shape))
            # Eager adds a boolean mask too, so a score that is NaN stays so.
            scores += entry.to(torch.float32) if self.is_additive else where(entry, scores.like(0), -math.inf)
        if self.is_causal and is_masked:
            scores = where(along(self.m).value() >= along(n).value(), scores, -math.inf)
        return scores, scale

    def _update_softmax(self, scores: str, factor: float, may_be_huge: bool) -> None:
        """`raised` are this block's weights, `weight` the sum of all so far, and `fade` rescales the earlier ones."""
        line = self.writer.line
        line(f"new_peak = tl.maximum(peak, tl.max({scores}, 1, keep_dims=True))")
        line('shift = tl.where(new_peak == float("-inf"), 0, new_peak)')
        if self.result.dtype not in HALVES:
            exponent = f"({scores} - shift) * {factor}"
            line(f"raised, fade = libdevice.exp({exponent}), libdevice.exp((peak - shift) * {factor})")
        else:
            factor *= _LOG2_E
            # One FMA is quicker, but would overflow on a mask made of the lowest float.
            exponent = f"({scores} - shift) * {factor}" if may_be_huge else f"{scores} * {factor} - shift * {factor}"
            line(f"raised, fade = fast_exp2({exponent}), fast_exp2((peak - shift) * {factor})")
        line("peak, weight = new_peak, weight * fade + tl.sum(raised, 1, keep_dims=True)")
