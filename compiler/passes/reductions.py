"""Brings norms, pooling and reductions to forms with one result, and splits those that would leave a GPU idle."""

import math
from collections.abc import Callable
from typing import Any

import torch

from compiler.graph import Node
from compiler.ops.reductions import may_cancel
from compiler.ops.table import LOWERINGS, refusal
from compiler.passes.builder import Builder, Rewrite, product

SUM, MEAN, VARIANCE = "aten.sum.dim_IntList", "aten.mean.dim", "aten.var.correction"
_LONG_ROW = 16_384
_ENOUGH_ROWS = 512
_PIECE = 128


def wide(build: Builder, node: Node) -> Node:
    return build.cast(node, torch.promote_types(node.dtype, torch.float32))


def normalize(build: Builder, x: Node, mean: Node, variance: Node, shape: list[int], args: dict[str, Any]) -> Node:
    """`shape` is the one in which the weight and bias broadcast."""
    weight, bias = (args[name] and build.reshape(args[name], shape) for name in ("weight", "bias"))
    parts = {"input": x, "mean": mean, "variance": variance, "weight": weight, "bias": bias}
    return build.make("nbtune.normalize", x.shape, x.dtype, **parts, eps=args.get("eps", args.get("epsilon")))


def _statistics(build: Builder, x: Node, dims: list[int]) -> tuple[Node, Node]:
    return build.reduce(MEAN, wide(build, x), dims), build.reduce(VARIANCE, wide(build, x), dims, correction=0)


def _batch_norm(build: Builder, norm: Node, part: Node) -> Node | None:
    x, args = norm.source, norm.args
    per_channel = [x.shape[1]] + [1] * (len(x.shape) - 2)
    if not args.get("training"):
        mean, variance = (build.reshape(args[name], per_channel) for name in ("running_mean", "running_var"))
    elif args.get("running_mean") is None:
        mean, variance = _statistics(build, x, [0, *range(2, len(x.shape))])
    else:
        return None
    return normalize(build, x, mean, variance, per_channel, args)


def _group_norm(build: Builder, norm: Node, part: Node) -> Node:
    x = norm.source
    batch, channels, area, groups = (norm.args[name] for name in ("N", "C", "HxW", "group"))
    grouped = build.reshape(x, [batch, groups, channels // groups, area])
    mean, variance = _statistics(build, grouped, [2, 3])
    if variance.op == VARIANCE:  # Not split, so one kernel does it all.
        return build.reshape(normalize(build, grouped, mean, variance, [*grouped.shape[1:3], 1], norm.args), x.shape)
    per_channel = [channels] + [1] * (len(x.shape) - 2)
    mean, variance = (
        build.reshape(build.expand(statistic, [*grouped.shape[:3], 1]), [batch, *per_channel])
        for statistic in (mean, variance)
    )
    return normalize(build, x, mean, variance, per_channel, norm.args)


def _as(op: str) -> Callable[[Builder, Node, Node], Node]:
    """The op that takes the same arguments and gives this part alone."""
    return lambda build, whole, part: build.make(op, part.shape, part.dtype, **whole.args)


def _extreme(op: str) -> Callable[[Builder, Node, Node], Node]:
    return lambda build, whole, part: build.make(
        op, part.shape, part.dtype, whole.source, [whole.args["dim"]], whole.args["keepdim"]
    )


def _position_of(op: str) -> Callable[[Builder, Node, Node], Node]:
    def rewrite(build: Builder, whole: Node, part: Node) -> Node:
        source = build.cast(whole.source, torch.uint8) if whole.source.dtype == torch.bool else whole.source
        return build.make(op, part.shape, part.dtype, **whole.args | {"self": source})

    return rewrite


def _adaptive_max_pool(build: Builder, whole: Node, part: Node) -> Node:
    if part.shape[-2:] == (1, 1):
        return build.reduce("aten.amax.default", whole.source, [len(part.shape) - 2, len(part.shape) - 1])
    return build.make("nbtune.adaptive_max_pool2d", part.shape, part.dtype, **whole.args)


_BATCH_NORMS = (
    "native_batch_norm.default cudnn_batch_norm.default miopen_batch_norm.default _batch_norm_no_update.default "
    "_native_batch_norm_legit_no_training.default _native_batch_norm_legit.no_stats "
    "_native_batch_norm_legit_functional.default"
)
_PARTS: dict[tuple[str, int], Callable[[Builder, Node, Node], Node | None]] = {
    **{(f"aten.{name}", 0): _batch_norm for name in _BATCH_NORMS.split()},
    ("aten.native_group_norm.default", 0): _group_norm,
    ("aten.native_layer_norm.default", 0): _as("aten.layer_norm.default"),
    ("aten.max_pool2d_with_indices.default", 0): _as("aten.max_pool2d.default"),
    ("aten.max_pool3d_with_indices.default", 0): _as("aten.max_pool3d.default"),
    ("aten.adaptive_max_pool2d.default", 0): _adaptive_max_pool,
    ("aten.var_mean.correction", 0): _as(VARIANCE),
    ("aten.var_mean.correction", 1): _as(MEAN),
    ("aten.max.dim", 0): _extreme("aten.amax.default"),
    ("aten.min.dim", 0): _extreme("aten.amin.default"),
    ("aten.max.dim", 1): _position_of("aten.argmax.default"),
    ("aten.min.dim", 1): _position_of("aten.argmin.default"),
}


def _single_result(build: Builder, node: Node) -> Node | None:
    rewrite = _PARTS.get((node.source.op, node.args["index"]))
    return rewrite(build, node.source, node) if rewrite else None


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
    row_dims = LOWERINGS[node.op].row_dims
    assert row_dims is not None
    shape, dims = node.source.shape, row_dims(node)
    length = product(shape, dims)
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
    source = build.cast(node.source, torch.float64) if cancels else wide(build, node.source)
    pieces = build.reshape(source, [*shape[:longest], shape[longest] // piece, piece, *shape[longest + 1 :]])
    inner, outer = [longest + 1], [dim + (dim > longest) for dim in dims]
    if node.op == VARIANCE:
        # The variance of the whole is the mean of the pieces' variances plus the variance of their means.
        means, spreads = build.reduce(MEAN, pieces, inner), build.reduce(VARIANCE, pieces, inner, correction=0)
        result = build.binary(
            "add", build.reduce(VARIANCE, means, outer, correction=0), build.reduce(MEAN, spreads, outer)
        )
        correction = 1 if node.args["correction"] is None else node.args["correction"]
        result = build.binary("mul", result, length / (length - correction)) if correction else result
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
    "getitem": [_single_result],
    "aten.sum.default": [_over_all_dims(SUM)],
    "aten.mean.default": [_over_all_dims(MEAN)],
    "aten.max.default": [_over_all_dims("aten.amax.default")],
    "aten.min.default": [_over_all_dims("aten.amin.default")],
    "aten.avg_pool2d.default": [_global_pool],
    "aten._adaptive_avg_pool2d.default": [_global_pool],
    "aten._softmax.default": [_plain_softmax],
    "aten._log_softmax.default": [_plain_softmax],
    **{op: [_split_long_rows] for op in (SUM, MEAN, VARIANCE, "aten.amax.default", "aten.amin.default")},
}
REDUCTION_REWRITES[MEAN].append(_drop_mean_of_one)
