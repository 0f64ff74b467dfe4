"""Decomposes multi-output ops, such as norms, into ops that compute each output (part) alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiler.ir.graph import Node
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.long_rows import MEAN, VARIANCE

PartRewrite = Callable[[Builder, Node, Node], Node | None]
"""Like a `Rewrite`, but given the op and then the `getitem` that picks one of its results."""


def normalize(build: Builder, x: Node, mean: Node, variance: Node, shape: list[int], args: dict[str, Any]) -> Node:
    """`shape` is the one in which the weight and bias broadcast."""
    weight, bias = (args[name] and build.reshape(args[name], shape) for name in ("weight", "bias"))
    parts = {"input": x, "mean": mean, "variance": variance, "weight": weight, "bias": bias}
    return build.make("nbtune.normalize", x.shape, x.dtype, **parts, eps=args.get("eps", args.get("epsilon")))


def moments(build: Builder, x: Node, dims: Sequence[int]) -> tuple[Node, Node]:
    return build.reduce(MEAN, build.widen(x), dims), build.reduce(VARIANCE, build.widen(x), dims)


def inverse_std(build: Builder, variance: Node, eps: float) -> Node:
    return build.unary("rsqrt", build.binary("add", variance, eps))


def batch_dims(x: Node) -> list[int]:
    return [0, *range(2, len(x.shape))]


def grouped_input(build: Builder, group_norm: Node) -> Node:
    batch, channels, area, groups = (group_norm.args[name] for name in ("N", "C", "HxW", "group"))
    return build.reshape(group_norm.source, [batch, groups, channels // groups, area])


def _batch_norm(build: Builder, norm: Node, part: Node) -> Node | None:
    x, args = norm.source, norm.args
    per_channel = [x.shape[1]] + [1] * (len(x.shape) - 2)
    if not args.get("training"):
        mean, variance = (build.reshape(args[name], per_channel) for name in ("running_mean", "running_var"))
    elif args.get("running_mean") is None:
        mean, variance = moments(build, x, batch_dims(x))
    else:
        return None
    return normalize(build, x, mean, variance, per_channel, args)


def _group_norm(build: Builder, norm: Node, part: Node) -> Node:
    x, grouped = norm.source, grouped_input(build, norm)
    mean, variance = moments(build, grouped, [2, 3])
    if variance.op == VARIANCE:  # Not split, so one kernel does it all.
        return build.reshape(normalize(build, grouped, mean, variance, [*grouped.shape[1:3], 1], norm.args), x.shape)
    per_channel = [x.shape[1]] + [1] * (len(x.shape) - 2)
    mean, variance = (
        build.reshape(build.expand(statistic, [*grouped.shape[:3], 1]), [x.shape[0], *per_channel])
        for statistic in (mean, variance)
    )
    return normalize(build, x, mean, variance, per_channel, norm.args)


def _as(op: str) -> PartRewrite:
    """The op that takes the same arguments and gives this part alone."""
    return lambda build, whole, part: build.make(op, part.shape, part.dtype, **whole.args)


def _extreme(op: str) -> PartRewrite:
    return lambda build, whole, part: build.make(
        op, part.shape, part.dtype, whole.source, [whole.args["dim"]], whole.args["keepdim"]
    )


def _position_of(op: str) -> PartRewrite:
    def rewrite(build: Builder, whole: Node, part: Node) -> Node:
        source = build.cast(whole.source, torch.uint8) if whole.source.dtype == torch.bool else whole.source
        return build.make(op, part.shape, part.dtype, **whole.args | {"self": source})

    return rewrite


def _adaptive_max_pool(build: Builder, whole: Node, part: Node) -> Node:
    if part.shape[-2:] == (1, 1):
        return build.reduce("aten.amax.default", whole.source, [len(part.shape) - 2, len(part.shape) - 1])
    return build.make("nbtune.adaptive_max_pool2d", part.shape, part.dtype, **whole.args)


_BATCH_NORM_NAMES = (
    "native_batch_norm.default cudnn_batch_norm.default miopen_batch_norm.default _batch_norm_no_update.default "
    "_native_batch_norm_legit_no_training.default _native_batch_norm_legit.no_stats "
    "_native_batch_norm_legit_functional.default"
)
BATCH_NORMS = [f"aten.{name}" for name in _BATCH_NORM_NAMES.split()]
_PARTS: dict[tuple[str, int], PartRewrite] = {
    **{(op, 0): _batch_norm for op in BATCH_NORMS},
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


PART_REWRITES: dict[str, list[Rewrite]] = {"getitem": [_single_result]}
