"""Reduces long rows in steps, so that many programs share each row and every element is read once.

Each step cuts what is left of a row into pieces, pads the last, and reduces each piece. All that one step computes
depends on the same pieces, so it fuses into one kernel.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import ceil_div, collapsed, size_along
from compiler.lowering.ops.reductions import degrees_of_freedom, may_cancel
from compiler.lowering.ops.table import LARGEST_HEAD, kind_of, refusal, row_dims
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.likely_strides import likely_strides

SUM, MEAN, VARIANCE = "aten.sum.dim_IntList", "aten.mean.dim", "aten.var.correction"
MAX, MIN = "aten.amax.default", "aten.amin.default"
LONG_ROW, ENOUGH_ROWS = 16_384, 512
_PIECE = 1024
_UNCACHED_ROW_BYTES = 128 << 10  # With a few such rows on each SM, the L2 cache has lost a row before its next pass.
# Where rows are interleaved in memory, as a norm's are in channels-last, a coalesced tile needs dozens of them.
_LONG_INTERLEAVED_ROW, _INTERLEAVED_PIECE = 1024, 256
_LONG_RUN = 128  # So many neighbours in memory are coalesced on their own.
_SHORT_RUN, _MANY_ELEMENTS = 16, 1 << 20


@dataclass(frozen=True)
class Step:
    """Reduces `pieces` pieces of `piece` partial results, each of which stands for `span` elements of a row."""

    pieces: int
    piece: int
    span: int
    length: int
    """The elements that are cut. The pieces may reach past them."""

    @property
    def is_last(self) -> bool:
        return self.pieces == 1

    def cut(self, build: Builder, partials: Node, fill: float) -> Node:
        """From `[..., run, partial results, 1]` to `[..., run, pieces, piece]`."""
        *outer, count, _ = partials.shape
        size, flat = self.pieces * self.piece, build.reshape(partials, [*outer, count])
        padded = build.make("aten.constant_pad_nd.default", [*outer, size], flat.dtype, flat, [0, size - count], fill)
        return build.reshape(padded, [*outer, self.pieces, self.piece])

    def reduce(self, build: Builder, op: str, pieces: Node) -> Node:
        rank = len(pieces.shape)
        return build.reduce(op, pieces, [rank - 3, rank - 1] if self.is_last else [rank - 1])

    def counts(self, build: Builder, like: Node, shape: tuple[int, int], span: int) -> Node | int:
        """How many elements each of a row's stretches of `span` holds. The last may hold fewer, or none."""
        if math.prod(shape) * span == self.length:
            return span
        left = self.arange(build, like, shape, self.length, -span)
        return build.cast(build.make("aten.clamp.default", shape, left.dtype, left, 0, span), like.dtype)

    def arange(self, build: Builder, like: Node, shape: tuple[int, int], start: int, step: int) -> Node:
        count, dtype = math.prod(shape), torch.int32 if self.length < 1 << 30 else torch.int64
        where = {"dtype": dtype, "device": torch.device(like.type.device)}
        numbers = build.make("aten.arange.start_step", [count], dtype, start, start + count * step, step, **where)
        return build.reshape(numbers, shape)


@dataclass(frozen=True)
class LongRows:
    """How a tensor's rows are cut. The lists of reduced dimensions are in the order of memory."""

    cut: Sequence[int]
    run: Sequence[int]
    """A few reduced neighbours in memory, such as a group's channels. They stay apart until the last step."""
    is_interleaved: bool

    def arranged(self, build: Builder, x: Node) -> Node:
        """As `[..., run, length, 1]`, where the first dimensions are those that are kept."""
        kept = [dim for dim in range(len(x.shape)) if dim not in (*self.run, *self.cut)]
        shape = [*(x.shape[dim] for dim in kept), size_along(x.shape, self.run), size_along(x.shape, self.cut), 1]
        return build.reshape(build.permute(x, [*kept, *self.run, *self.cut]), shape)

    def steps(self, x: Node) -> Iterator[Step]:
        piece, longest = (_INTERLEAVED_PIECE, _LONG_INTERLEAVED_ROW) if self.is_interleaved else (_PIECE, LONG_ROW - 1)
        length = count = size_along(x.shape, self.cut)
        span = 1
        while count > longest or span == 1:
            count = ceil_div(count, piece)
            yield Step(count, piece, span, length)
            span *= piece
        yield Step(1, count, span, length)

    def reduce(self, build: Builder, op: str, x: Node) -> Node:
        partials = self.arranged(build, x)
        for step in self.steps(x):
            partials = step.reduce(build, op, step.cut(build, partials, _identity(op, x.dtype)))
        return partials


def long_rows(build: Builder, x: Node, dims: Sequence[int], saves_a_pass: bool = False) -> LongRows | None:
    """How to cut the rows along `dims`, or None if they fill the GPU as they are and would be read no less often."""
    length = size_along(x.shape, dims)
    if length <= _INTERLEAVED_PIECE or not x.type.numel:
        return None
    strides = [stride or math.inf for stride in likely_strides(x, build.switches)]
    ordered = sorted(dims, key=lambda dim: -strides[dim])
    next_row = min((stride for dim, stride in enumerate(strides) if dim not in dims), default=math.inf)
    run = [dim for dim in ordered if strides[dim] < next_row]
    if size_along(x.shape, run) >= _LONG_RUN:
        is_uncached = saves_a_pass and length * x.dtype.itemsize >= _UNCACHED_ROW_BYTES
        is_long = is_uncached or (length >= LONG_ROW and x.type.numel // length < ENOUGH_ROWS)
        return LongRows(ordered, (), False) if is_long else None
    cut = [dim for dim in ordered if dim not in run]
    # A whole row in one tile reads a run at a time, which wastes most of a sector if the run is short.
    is_wasteful = 1 < size_along(x.shape, run) < _SHORT_RUN and x.type.numel >= _MANY_ELEMENTS
    longest = _INTERLEAVED_PIECE if is_wasteful else _LONG_INTERLEAVED_ROW
    # Partial results, as of a sum over the batch, are few already.
    is_long = size_along(x.shape, cut) > longest and kind_of(x) != "reduction"
    return LongRows(cut, run, True) if is_long else None


def _rows_of(build: Builder, node: Node, saves_a_pass: bool = False) -> LongRows | None:
    if refusal(node, build.device) or torch.bool in (node.dtype, node.source.dtype):
        return None
    rows = long_rows(build, node.source, row_dims(node), saves_a_pass)
    return rows if rows and build.switches.use("split_reduction") else None


def _identity(op: str, dtype: torch.dtype) -> float:
    if op == SUM:
        return 0
    if dtype.is_floating_point:
        return -math.inf if op == MAX else math.inf
    return torch.iinfo(dtype).min if op == MAX else torch.iinfo(dtype).max


def _as_result(build: Builder, result: Node, node: Node) -> Node:
    return build.reshape(build.cast(result, node.dtype), node.shape)


def _addends(build: Builder, node: Node) -> Node:
    """The source in the type that it is added up in, which is the same for its mean and its variance."""
    x = build.cast(node.source, node.dtype)
    if not node.dtype.is_floating_point:
        return x
    is_widened = x.op == "nbtune.cast" and x.source.dtype.itemsize < x.dtype.itemsize
    return build.cast(x, torch.float64) if may_cancel(node) and not is_widened else build.widen(x)


def _sum(build: Builder, node: Node) -> Node | None:
    if not (node.dtype.is_floating_point or node.dtype == torch.int64) or not (rows := _rows_of(build, node)):
        return None
    total = rows.reduce(build, SUM, _addends(build, node))
    length = node.source.type.numel // node.type.numel
    return _as_result(build, build.binary("div", total, length) if node.op == MEAN else total, node)


def _extreme(build: Builder, node: Node) -> Node | None:
    rows = _rows_of(build, node)
    return _as_result(build, rows.reduce(build, node.op, node.source), node) if rows else None


def _euclidean_norm(build: Builder, node: Node) -> Node | None:
    if node.args["ord"] != 2 or not (rows := _rows_of(build, node)):
        return None
    x = build.widen(build.cast(node.source, node.dtype))
    return _as_result(build, build.unary("sqrt", rows.reduce(build, SUM, build.binary("mul", x, x))), node)


def _variance(build: Builder, node: Node) -> Node | None:
    """Chan's method: a piece's squared deviations are its parts' own, plus those of its parts' means."""
    if not (rows := _rows_of(build, node)):
        return None
    x, length = _addends(build, node), node.source.type.numel // node.type.numel
    total, squares = rows.arranged(build, x), None
    for step in rows.steps(x):
        parts = step.cut(build, total, 0)
        total = step.reduce(build, SUM, parts)
        counts = step.counts(build, x, (step.pieces, step.piece), step.span)
        sizes = length if step.is_last else step.counts(build, x, (step.pieces, 1), step.span * step.piece)
        mean = build.binary("div", total, sizes)
        if isinstance(counts, Node):
            gaps = build.make("aten.addcmul.default", parts.shape, x.dtype, parts, counts, mean, value=-1)
            counts = build.make("aten.clamp_min.default", counts.shape, x.dtype, counts, 1)
        else:
            gaps = build.binary("sub", parts, mean, alpha=counts)
        if squares is None:
            terms = build.binary("mul", gaps, gaps)
        else:
            between = build.binary("mul", gaps, build.binary("div", gaps, counts))
            terms = build.binary("add", between, step.cut(build, squares, 0))
        squares = step.reduce(build, SUM, terms)
    assert squares is not None
    freedom = degrees_of_freedom(node, length)
    result = build.binary("mul", squares, 1 / freedom if freedom else math.inf)
    return _as_result(build, result if node.op == VARIANCE else build.unary("sqrt", result), node)


def _position_of(op: str) -> Rewrite:
    """Each step keeps the lowest position of an extreme or of a NaN, which is eager's choice."""

    def rewrite(build: Builder, node: Node) -> Node | None:
        x = node.source
        if not (rows := _rows_of(build, node)):
            return None
        if len(row_dims(node)) > 1:  # Positions count in the order of the shape, not of memory.
            x, rows = build.reshape(x, [x.type.numel]), LongRows([0], (), False)
        values, positions = rows.arranged(build, x), None
        for step in rows.steps(x):
            parts = step.cut(build, values, _identity(op, x.dtype))
            values = step.reduce(build, op, parts)
            misses = build.binary("bitwise_and", build.compare("ne", parts, values), build.compare("eq", parts, parts))
            if positions is None:
                places = step.arange(build, x, (step.pieces, step.piece), 0, 1)
            else:
                places = step.cut(build, positions, step.length)
            found = build.make("aten.masked_fill.Scalar", parts.shape, places.dtype, places, misses, step.length)
            positions = step.reduce(build, MIN, found)
        assert positions is not None
        return _as_result(build, positions, node)

    return rewrite


def _minus_max(build: Builder, x: Node, top: Node) -> Node:
    """Never positive, and zero at the maximum even if that is infinite, as for a piece that is all masked."""
    gaps = build.binary("sub", x, top)
    return build.make("aten.masked_fill.Scalar", x.shape, x.dtype, gaps, build.compare("ge", x, top), 0)


def _may_be_scores(node: Node) -> bool:
    """Whether it comes from a GEMM as shallow as a head. Fusion can then make one kernel of the whole attention."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if node.op in ("aten.mm.default", "aten.bmm.default") and node.source.shape[-1] <= LARGEST_HEAD:
            return True
        if kind_of(node) in ("view", "pointwise"):
            pending += [operand for operand in node.operands if operand not in seen]
            seen.update(node.operands)
    return False


def _softmax(build: Builder, node: Node) -> Node | None:
    """The online softmax: each piece has its own maximum, and its sum is rescaled when pieces are joined."""
    if not long_rows(build, node.source, row_dims(node), saves_a_pass=True):
        return None
    is_attention = node.op == "aten._softmax.default" and _may_be_scores(node.source)
    if is_attention or not (rows := _rows_of(build, node, saves_a_pass=True)):
        return None
    x = build.widen(node.source)
    top, total = rows.arranged(build, x), None
    for step in rows.steps(x):
        parts = step.cut(build, top, -math.inf)
        top = step.reduce(build, MAX, parts)
        weights = build.unary("exp", _minus_max(build, parts, top))
        total = step.reduce(build, SUM, build.binary("mul", weights, step.cut(build, total, 0)) if total else weights)
    assert total is not None
    total = build.binary("add", total, build.binary("sub", top, top))  # An infinite maximum makes the row NaN.
    shape = collapsed(x.shape, row_dims(node))
    shifted = _minus_max(build, x, build.reshape(top, shape))
    if node.op == "aten._softmax.default":
        result = build.binary("div", build.unary("exp", shifted), build.reshape(total, shape))
    else:
        result = build.binary("sub", shifted, build.reshape(build.unary("log", total), shape))
    return build.cast(result, node.dtype)


LONG_ROW_REWRITES: dict[str, list[Rewrite]] = {
    SUM: [_sum],
    MEAN: [_sum],
    MAX: [_extreme],
    MIN: [_extreme],
    VARIANCE: [_variance],
    "aten.std.correction": [_variance],
    "aten.linalg_vector_norm.default": [_euclidean_norm],
    "aten.argmax.default": [_position_of(MAX)],
    "aten.argmin.default": [_position_of(MIN)],
    "aten._softmax.default": [_softmax],
    "aten._log_softmax.default": [_softmax],
}
