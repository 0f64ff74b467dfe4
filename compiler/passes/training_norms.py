"""Decomposes the statistics and gradients of norms into reductions that fuse.

A reduction over the batch has few results and strided inputs, so it is split in two steps to fill the GPU.
"""

import math
from collections.abc import Sequence

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import collapsed, size_along
from compiler.lowering.ops.reductions import normalized_dims
from compiler.lowering.ops.table import row_dims
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.long_rows import MEAN, SUM, VARIANCE
from compiler.passes.norms import unmerged
from compiler.passes.parts import PartRewrite, grouped_input, inverse_std, moments, normalize
from compiler.passes.reductions import batch_split

_FEW_TERMS, _LONG_RUN, _MANY_SUMS = 8, 32, 4096


def _batch_sums(build: Builder, tensors: Sequence[Node], dims: Sequence[int]) -> list[Node]:
    if split := batch_split(build, tensors[0].shape, dims):
        sums = split.reduce(build, *((tensor, SUM, SUM) for tensor in tensors))
        return [build.reshape(total, collapsed(tensors[0].shape, dims)) for total in sums]
    return [build.reduce(SUM, tensor, dims) for tensor in tensors]


def _batch_moments(build: Builder, x: Node, dims: Sequence[int]) -> tuple[Node, Node]:
    if not (split := batch_split(build, x.shape, dims)):
        return moments(build, x, dims)
    x, shape = build.widen(x), collapsed(x.shape, dims)
    between, mean, within = split.reduce(build, (x, MEAN, VARIANCE), (x, MEAN, MEAN), (x, VARIANCE, MEAN))
    variance = build.binary("add", between, within)  # The law of total variance.
    return build.reshape(mean, shape), build.reshape(variance, shape)


def _as_part(build: Builder, node: Node, part: Node) -> Node:
    return build.cast(build.reshape(node, part.shape), part.dtype)


def _unrounded(build: Builder, statistic: Node, shape: Sequence[int]) -> Node:
    is_rounded = statistic.op == "nbtune.cast" and statistic.source.dtype.itemsize > statistic.dtype.itemsize
    return build.reshape(statistic.source if is_rounded else build.widen(statistic), shape)


def _batch_norm(build: Builder, norm: Node, part: Node) -> Node | None:
    """Its outputs are the result, the batch's mean and rstd, and the new running mean and variance."""
    (x, dims), args, index = unmerged(norm.source), norm.args, part.args["index"]
    if not args["training"]:
        return None
    mean, variance = _batch_moments(build, x, dims)
    if index == 0:
        shape = list(mean.shape[1:] if 0 in dims else mean.shape)
        return build.reshape(normalize(build, x, mean, variance, shape, args), part.shape)
    if index < 3:
        return _as_part(build, mean if index == 1 else inverse_std(build, variance, args["eps"]), part)
    count, momentum = size_along(x.shape, dims), args["momentum"]
    name, new, weight = (
        ("running_mean", mean, momentum) if index == 3 else ("running_var", variance, momentum * count / (count - 1))
    )
    old = build.binary("mul", build.widen(args[name]), 1 - momentum)
    return _as_part(build, build.binary("add", old, build.reshape(new, old.shape), alpha=weight), part)


def _batch_norm_backward(build: Builder, norm: Node, part: Node) -> Node:
    """Its parts, as those of a layer norm's, are the gradients of the input, the weight and the bias."""
    args, (x, dims) = norm.args, unmerged(norm.args["input"])
    gradient, x = build.widen(build.reshape(args["grad_out"], x.shape)), build.widen(x)
    shape, count = collapsed(x.shape, dims), size_along(x.shape, dims)
    if args["train"]:
        mean, rstd = (_unrounded(build, args[name], shape) for name in ("save_mean", "save_invstd"))
    else:
        mean, variance = (build.reshape(build.widen(args[name]), shape) for name in ("running_mean", "running_var"))
        rstd = inverse_std(build, variance, args["eps"])
    total, moment = _batch_sums(build, [gradient, build.binary("mul", gradient, build.binary("sub", x, mean))], dims)
    if part.args["index"]:
        return _as_part(build, build.binary("mul", moment, rstd) if part.args["index"] == 1 else total, part)
    if args["train"]:
        slope = build.binary("mul", moment, build.binary("mul", rstd, rstd))
        # From `x` again: were its distance from the mean shared with the sums, it would be stored for both.
        trend = build.binary("mul", build.binary("rsub", x, mean), slope)
        gradient = build.binary("add", gradient, build.binary("sub", trend, total), alpha=1 / count)
    scale = rstd if args["weight"] is None else build.binary("mul", rstd, build.reshape(args["weight"], shape))
    return build.reshape(build.cast(build.binary("mul", gradient, scale), part.dtype), part.shape)


def _row_statistic(build: Builder, x: Node, dims: list[int], eps: float, part: Node) -> Node:
    x = build.widen(x)
    if part.args["index"] == 1:
        return _as_part(build, build.reduce(MEAN, x, dims), part)
    return _as_part(build, inverse_std(build, build.reduce(VARIANCE, x, dims), eps), part)


def _layer_norm(build: Builder, norm: Node, part: Node) -> Node | None:
    return (
        _row_statistic(build, norm.source, normalized_dims(norm), norm.args["eps"], part)
        if part.args["index"]
        else None
    )


def _group_norm(build: Builder, norm: Node, part: Node) -> Node | None:
    grouped = grouped_input(build, norm)
    return _row_statistic(build, grouped, [2, 3], norm.args["eps"], part) if part.args["index"] else None


def _layer_norm_backward(build: Builder, norm: Node, part: Node) -> Node:
    args = norm.args
    gradient, x, dims = build.widen(args["grad_out"]), build.widen(args["input"]), normalized_dims(norm)
    mean, rstd = (_unrounded(build, args[name], collapsed(x.shape, dims)) for name in ("mean", "rstd"))
    if part.args["index"]:
        terms = [build.binary("mul", gradient, build.binary("mul", build.binary("sub", x, mean), rstd)), gradient]
        sums = _batch_sums(build, terms, range(dims[0])) if dims[0] else terms
        return _as_part(build, sums[part.args["index"] - 1], part)
    below = build.binary("mul", build.binary("rsub", x, mean), rstd)  # Not shared, as in a batch norm.
    gradient = gradient if args["weight"] is None else build.binary("mul", gradient, args["weight"])
    level, slope = (build.reduce(MEAN, term, dims) for term in (gradient, build.binary("mul", gradient, below)))
    rest = build.binary("sub", build.binary("sub", gradient, level), build.binary("mul", below, slope))
    return _as_part(build, build.binary("mul", rest, rstd), part)


_PARTS: dict[str, PartRewrite] = {
    "aten._native_batch_norm_legit_functional.default": _batch_norm,
    "aten._native_batch_norm_legit.no_stats": _batch_norm,
    "aten.native_batch_norm_backward.default": _batch_norm_backward,
    "aten.native_layer_norm.default": _layer_norm,
    "aten.native_layer_norm_backward.default": _layer_norm_backward,
    "aten.native_group_norm.default": _group_norm,
}


def _part(build: Builder, part: Node) -> Node | None:
    rewrite = _PARTS.get(part.source.op)
    return rewrite(build, part.source, part) if rewrite and part.is_tensor and part.source.source.type.numel else None


def _short_sum(build: Builder, node: Node) -> Node | None:
    """Adds up a few slices, as for the gradient of grouped keys. So it is pointwise, and fuses with its readers."""
    shape = node.source.shape
    dims = [dim for dim in row_dims(node) if shape[dim] > 1]
    if len(dims) != 1 or shape[dims[0]] > _FEW_TERMS or math.prod(shape[dims[0] + 1 :]) < _LONG_RUN:
        return None
    if not (node.dtype.is_floating_point and node.type.numel >= _MANY_SUMS and node.source.dtype == node.dtype):
        return None
    total, *rest = (build.widen(build.slice(node.source, dims[0], at, at + 1)) for at in range(shape[dims[0]]))
    for term in rest:
        total = build.binary("add", total, term)
    return _as_part(build, total, node)


def _sum_over_batch(build: Builder, node: Node) -> Node | None:
    """Splits a sum over the batch, such as a bias gradient. A sum of sums is the second step of a split already."""
    shape, dims = node.source.shape, row_dims(node)
    if node.type.numel < 2 or dims[0] or node.source.op == SUM or not node.dtype.is_floating_point:
        return None
    if not batch_split(build, shape, dims):
        return None
    source = build.cast(node.source, torch.promote_types(node.dtype, torch.float32))
    return _as_part(build, _batch_sums(build, [source], dims)[0], node)


TRAINING_NORM_REWRITES: dict[str, list[Rewrite]] = {"getitem": [_part], SUM: [_short_sum, _sum_over_batch]}
