"""Canonicalises reductions and global pooling, and splits those over a batch or a group into even pieces."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from compiler.ir.geometry import geometry
from compiler.ir.graph import Node
from compiler.ir.layout import size_along
from compiler.lowering.ops.reductions import degrees_of_freedom, may_cancel
from compiler.lowering.ops.table import refusal, row_dims
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.long_rows import ENOUGH_ROWS, LONG_ROW, MEAN, SUM, VARIANCE

_LONG_BATCH, _MOST_PIECES = 256, 4096
_PIECE, _SHORTEST_BATCH_PIECE = 128, 16


def _over_all_dims(op: str) -> Rewrite:
    def rewrite(build: Builder, node: Node) -> Node:
        dims = list(range(len(node.source.shape)))
        return build.make(op, node.shape, node.dtype, node.source, dims, dtype=node.args.get("dtype"))

    return rewrite


def _global_pool(build: Builder, node: Node) -> Node | None:
    whole = node.shape[-2:] == (1, 1) and node.dtype.is_floating_point
    if "kernel_size" in node.args:
        covers = tuple(geometry(node, "kernel_size", 2)) == node.source.shape[-2:]
        whole = whole and covers and not any(node.args["padding"]) and not node.args["divisor_override"]
    return build.reduce(MEAN, node.source, [len(node.shape) - 2, len(node.shape) - 1]) if whole else None


class Split(NamedTuple):
    """A reduction over `dims` in two steps: within short pieces, then across their partial results."""

    dims: Sequence[int]
    cut: int
    """The dimension that is cut into pieces."""
    piece: int
    """The length of a piece along `cut`."""
    whole: Sequence[int] = ()
    """Dimensions after `cut` that the first step reduces too."""

    def reduce(self, build: Builder, *reductions: tuple[Node, str, str]) -> list[Node]:
        """Each reduction is a tensor, its first op and its second. The results keep the extra dimension.

        All first steps come before any second one, so that they fuse into one kernel.
        """
        shape, cut = reductions[0][0].shape, self.cut
        split_shape = [*shape[:cut], shape[cut] // self.piece, self.piece, *shape[cut + 1 :]]
        within = [dim + 1 for dim in (cut, *self.whole)]
        across = [dim + (dim > cut) for dim in self.dims if dim not in self.whole]
        tensors, firsts, seconds = zip(*reductions, strict=True)
        pieces = [build.reshape(tensor, split_shape) for tensor in tensors]
        partials = [build.reduce(op, each, within) for op, each in zip(firsts, pieces, strict=True)]
        return [build.reduce(op, each, across) for op, each in zip(seconds, partials, strict=True)]


def _largest_divisor(size: int, limit: int) -> int:
    return max(divisor for divisor in range(1, min(size, limit) + 1) if size % divisor == 0)


def batch_split(build: Builder, shape: Sequence[int], dims: Sequence[int]) -> Split | None:
    """How to split a reduction over the batch, if at all: a piece is about `_PIECE` of its innermost elements."""
    length, inner = size_along(shape, dims), 1
    if length <= _LONG_BATCH:
        return None
    for cut in reversed(dims):
        if inner * shape[cut] > _PIECE:
            break
        inner *= shape[cut]
    piece = _largest_divisor(shape[cut], _PIECE // inner)
    if inner * piece < _SHORTEST_BATCH_PIECE:  # Then the next larger divisor.
        piece = next(size for size in range(piece + 1, shape[cut] + 1) if shape[cut] % size == 0)
    if inner * piece == length or not build.switches.use("split_reduction"):
        return None
    return Split(dims, cut, piece, [dim for dim in dims if dim > cut])


def _split_groups(build: Builder, node: Node) -> Node | None:
    """A group norm's statistics, where its pixels divide evenly into a few pieces. They then need no padding."""
    shape, dims = node.source.shape, row_dims(node)
    length = size_along(shape, dims)
    if length < LONG_ROW or node.type.numel >= ENOUGH_ROWS or dims != [2, 3] or refusal(node, build.device):
        return None
    split = Split(dims, 3, _largest_divisor(shape[3], _PIECE))
    is_even = split.piece >= _PIECE // 2 and length // split.piece <= _MOST_PIECES and shape[2] < min(_PIECE, shape[3])
    if not is_even or node.source.dtype != node.dtype or not node.dtype.is_floating_point or may_cancel(node):
        return None
    if not build.switches.use("split_reduction"):
        return None
    x = build.widen(node.source)
    if node.op == VARIANCE:
        # The law of total variance: the variance of the pieces' means plus the mean of their variances.
        result = build.binary("add", *split.reduce(build, (x, MEAN, VARIANCE), (x, VARIANCE, MEAN)))
        if (freedom := degrees_of_freedom(node, length)) != length:
            result = build.binary("mul", result, length / freedom if freedom else math.inf)
    else:
        [result] = split.reduce(build, (x, MEAN, MEAN))
    return build.reshape(build.cast(result, node.dtype), node.shape)


def _drop_mean_of_one(build: Builder, node: Node) -> Node | None:
    is_single = node.type.numel == node.source.type.numel and node.dtype == node.source.dtype
    return build.reshape(node.source, node.shape) if is_single else None


def _plain_softmax(build: Builder, node: Node) -> Node | None:
    if not node.args["half_to_float"]:
        return None
    return build.make(node.op, node.shape, node.dtype, build.cast(node.source, node.dtype), node.args["dim"], False)


REDUCTION_REWRITES: dict[str, list[Rewrite]] = {
    "aten.sum.default": [_over_all_dims(SUM)],
    "aten.mean.default": [_over_all_dims(MEAN)],
    "aten.max.default": [_over_all_dims("aten.amax.default")],
    "aten.min.default": [_over_all_dims("aten.amin.default")],
    "aten.avg_pool2d.default": [_global_pool],
    "aten._adaptive_avg_pool2d.default": [_global_pool],
    "aten._softmax.default": [_plain_softmax],
    "aten._log_softmax.default": [_plain_softmax],
    VARIANCE: [_split_groups],
    MEAN: [_split_groups, _drop_mean_of_one],
}
