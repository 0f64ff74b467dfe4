"""Brings reductions and global pooling to a few forms, and splits those that would leave a GPU idle."""

import math

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import size_along
from compiler.lowering.ops.reductions import degrees_of_freedom, may_cancel
from compiler.lowering.ops.table import refusal, row_dims
from compiler.passes.builder import Builder, Rewrite

SUM, MEAN, VARIANCE = "aten.sum.dim_IntList", "aten.mean.dim", "aten.var.correction"
_LONG_ROW = 16_384
_ENOUGH_ROWS = 512
_PIECE = 128


def _over_all_dims(op: str) -> Rewrite:
    def rewrite(build: Builder, node: Node) -> Node:
        dims = list(range(len(node.source.shape)))
        return build.make(op, node.shape, node.dtype, node.source, dims, dtype=node.args.get("dtype"))

    return rewrite


def _global_pool(build: Builder, node: Node) -> Node | None:
    whole = node.shape[-2:] == (1, 1) and node.dtype.is_floating_point
    if "kernel_size" in node.args:
        covers = tuple(node.args["kernel_size"] * 2)[:2] == node.source.shape[-2:]
        whole = whole and covers and not any(node.args["padding"]) and not node.args["divisor_override"]
    return build.reduce(MEAN, node.source, [len(node.shape) - 2, len(node.shape) - 1]) if whole else None


def _split_long_rows(build: Builder, node: Node) -> Node | None:
    """Reduce short pieces first, then the pieces' results."""
    shape, dims = node.source.shape, row_dims(node)
    length = size_along(shape, dims)
    if length < _LONG_ROW or node.type.numel >= _ENOUGH_ROWS or refusal(node, build.device):
        return None
    longest = max(dims, key=shape.__getitem__)
    wanted = _PIECE if len(dims) > 1 else math.isqrt(length) * 2
    piece = max(size for size in range(1, min(wanted, shape[longest]) + 1) if shape[longest] % size == 0)
    if piece < 8 or node.source.dtype != node.dtype or not node.dtype.is_floating_point:
        return None
    if not build.switches.use("split_reduction"):
        return None
    cancels = node.op in (MEAN, SUM) and may_cancel(node)
    source = build.cast(node.source, torch.float64) if cancels else build.widen(node.source)
    pieces = build.reshape(source, [*shape[:longest], shape[longest] // piece, piece, *shape[longest + 1 :]])
    inner, outer = [longest + 1], [dim + (dim > longest) for dim in dims]
    if node.op == VARIANCE:
        # The variance of the whole is the mean of the pieces' variances plus the variance of their means.
        means, spreads = build.reduce(MEAN, pieces, inner), build.reduce(VARIANCE, pieces, inner, correction=0)
        between = build.reduce(VARIANCE, means, outer, correction=0)
        result = build.binary("add", between, build.reduce(MEAN, spreads, outer))
        if (freedom := degrees_of_freedom(node, length)) != length:
            result = build.binary("mul", result, length / freedom if freedom else math.inf)
    else:
        result = build.reduce(node.op, build.reduce(node.op, pieces, inner), outer)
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
    **{op: [_split_long_rows] for op in (SUM, VARIANCE, "aten.amax.default", "aten.amin.default")},
    MEAN: [_split_long_rows, _drop_mean_of_one],
}
