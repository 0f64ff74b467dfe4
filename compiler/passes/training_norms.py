"""Norms in training: their statistics and gradients as reductions that fuse, and that fill a GPU.

These reduce over the batch, so that there are few results and their inputs lie far apart. Each is done in two steps:
short pieces first, which one kernel does for all that is summed over the same elements, then the pieces' results.
"""

from collections.abc import Sequence

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import collapsed, size_along
from compiler.lowering.ops.table import row_dims
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.parts import PartRewrite, normalize
from compiler.passes.reductions import MEAN, SUM, VARIANCE

_PIECE, _SHORTEST_PIECE = 128, 16
_LONGEST_WHOLE = 256


def _in_pieces(build: Builder, tensors: Sequence[Node], dims: Sequence[int]) -> tuple[list[Node], list[int], list[int]]:
    """The tensors with one dimension cut in two, the dimensions within a piece, and those across pieces."""
    shape, length = tensors[0].shape, 1
    if size_along(shape, dims) > _LONGEST_WHOLE:
        for cut in reversed(dims):
            if length * shape[cut] > _PIECE:
                break
            length *= shape[cut]
        sizes = [size for size in range(1, shape[cut] + 1) if shape[cut] % size == 0]
        size = max(size for size in sizes if length * size <= _PIECE)
        if length * size < _SHORTEST_PIECE:
            size = min(size for size in sizes if length * size > _PIECE)
        if length * size < size_along(shape, dims) and build.switches.use("split_reduction"):
            cut_shape = [*shape[:cut], shape[cut] // size, size, *shape[cut + 1 :]]
            within, across = [dim + 1 for dim in dims if dim >= cut], [dim for dim in dims if dim <= cut]
            return [build.reshape(tensor, cut_shape) for tensor in tensors], within, across
    return list(tensors), list(dims), []


def _sums(build: Builder, tensors: Sequence[Node], dims: Sequence[int]) -> list[Node]:
    pieces, within, across = _in_pieces(build, tensors, dims)
    sums = [build.reduce(SUM, piece, within) for piece in pieces]
    sums = [build.reduce(SUM, partial, across) for partial in sums] if across else sums
    return [build.reshape(total, collapsed(tensors[0].shape, dims)) for total in sums]


def _moments(build: Builder, x: Node, dims: Sequence[int]) -> tuple[Node, Node]:
    [pieces], within, across = _in_pieces(build, [build.widen(x)], dims)
    mean, variance = build.reduce(MEAN, pieces, within), build.reduce(VARIANCE, pieces, within, correction=0)
    if across:
        between = build.reduce(VARIANCE, mean, across, correction=0)
        mean, variance = build.reduce(MEAN, mean, across), build.reduce(MEAN, variance, across)
        variance = build.binary("add", between, variance)
    return build.reshape(mean, collapsed(x.shape, dims)), build.reshape(variance, collapsed(x.shape, dims))


def _inverse_spread(build: Builder, variance: Node, eps: float) -> Node:
    return build.make("aten.rsqrt.default", variance.shape, variance.dtype, build.binary("add", variance, eps))


def _as_part(build: Builder, node: Node, part: Node) -> Node:
    return build.cast(build.reshape(node, part.shape), part.dtype)


def _unrounded(build: Builder, statistic: Node, shape: Sequence[int]) -> Node:
    is_rounded = statistic.op == "nbtune.cast" and statistic.source.dtype.itemsize > statistic.dtype.itemsize
    return build.reshape(statistic.source if is_rounded else build.widen(statistic), shape)


def _batch_dims(x: Node) -> list[int]:
    return [0, *range(2, len(x.shape))]


def _batch_norm(build: Builder, norm: Node, part: Node) -> Node | None:
    """Its parts are the result, the batch's mean and inverse spread, and the new running mean and variance."""
    x, args, index = norm.source, norm.args, part.args["index"]
    if not args["training"]:
        return None
    mean, variance = _moments(build, x, _batch_dims(x))
    if index == 0:
        return normalize(build, x, mean, variance, list(mean.shape[1:]), args)
    if index < 3:
        return _as_part(build, mean if index == 1 else _inverse_spread(build, variance, args["eps"]), part)
    count, momentum = size_along(x.shape, _batch_dims(x)), args["momentum"]
    name, new, weight = (
        ("running_mean", mean, momentum) if index == 3 else ("running_var", variance, momentum * count / (count - 1))
    )
    old = build.binary("mul", build.widen(args[name]), 1 - momentum)
    return _as_part(build, build.binary("add", old, build.reshape(new, old.shape), alpha=weight), part)


def _batch_norm_backward(build: Builder, norm: Node, part: Node) -> Node:
    """Its parts, as those of a layer norm's, are the gradients of the input, the weight and the bias."""
    args = norm.args
    gradient, x, dims = build.widen(args["grad_out"]), build.widen(args["input"]), _batch_dims(args["input"])
    shape, count = collapsed(x.shape, dims), size_along(x.shape, dims)
    if args["train"]:
        mean, inverse = (_unrounded(build, args[name], shape) for name in ("save_mean", "save_invstd"))
    else:
        mean, variance = (build.reshape(build.widen(args[name]), shape) for name in ("running_mean", "running_var"))
        inverse = _inverse_spread(build, variance, args["eps"])
    total, moment = _sums(build, [gradient, build.binary("mul", gradient, build.binary("sub", x, mean))], dims)
    if part.args["index"]:
        return _as_part(build, build.binary("mul", moment, inverse) if part.args["index"] == 1 else total, part)
    if args["train"]:
        slope = build.binary("mul", moment, build.binary("mul", inverse, inverse))
        # From `x` again: were its distance from the mean shared with the sums, it would be stored for both.
        trend = build.binary("mul", build.binary("rsub", x, mean), slope)
        gradient = build.binary("add", gradient, build.binary("sub", trend, total), alpha=1 / count)
    scale = inverse if args["weight"] is None else build.binary("mul", inverse, build.reshape(args["weight"], shape))
    return _as_part(build, build.binary("mul", gradient, scale), part)


def _row_statistic(build: Builder, x: Node, dims: list[int], eps: float, part: Node) -> Node:
    x = build.widen(x)
    if part.args["index"] == 1:
        return _as_part(build, build.reduce(MEAN, x, dims), part)
    return _as_part(build, _inverse_spread(build, build.reduce(VARIANCE, x, dims, correction=0), eps), part)


def _normalized_dims(x: Node, norm: Node) -> list[int]:
    return list(range(len(x.shape)))[-len(norm.args["normalized_shape"]) :]


def _layer_norm(build: Builder, norm: Node, part: Node) -> Node | None:
    x = norm.source
    return _row_statistic(build, x, _normalized_dims(x, norm), norm.args["eps"], part) if part.args["index"] else None


def _group_norm(build: Builder, norm: Node, part: Node) -> Node | None:
    batch, channels, area, groups = (norm.args[name] for name in ("N", "C", "HxW", "group"))
    grouped = build.reshape(norm.source, [batch, groups, channels // groups, area])
    return _row_statistic(build, grouped, [2, 3], norm.args["eps"], part) if part.args["index"] else None


def _layer_norm_backward(build: Builder, norm: Node, part: Node) -> Node:
    args = norm.args
    gradient, x, dims = build.widen(args["grad_out"]), build.widen(args["input"]), _normalized_dims(args["input"], norm)
    mean, inverse = (_unrounded(build, args[name], collapsed(x.shape, dims)) for name in ("mean", "rstd"))
    if part.args["index"]:
        terms = [build.binary("mul", gradient, build.binary("mul", build.binary("sub", x, mean), inverse)), gradient]
        sums = _sums(build, terms, range(dims[0])) if dims[0] else terms
        return _as_part(build, sums[part.args["index"] - 1], part)
    below = build.binary("mul", build.binary("rsub", x, mean), inverse)  # Not shared, as in a batch norm.
    gradient = gradient if args["weight"] is None else build.binary("mul", gradient, args["weight"])
    level, slope = (build.reduce(MEAN, term, dims) for term in (gradient, build.binary("mul", gradient, below)))
    rest = build.binary("sub", build.binary("sub", gradient, level), build.binary("mul", below, slope))
    return _as_part(build, build.binary("mul", rest, inverse), part)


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


def _sum_over_batch(build: Builder, node: Node) -> Node | None:
    """As for the gradient of a bias. A sum of sums is a second step already."""
    shape, dims = node.source.shape, row_dims(node)
    if node.type.numel < 2 or dims[0] or node.source.op == SUM or not node.dtype.is_floating_point:
        return None
    if size_along(shape, dims) <= _LONGEST_WHOLE or not _in_pieces(build, [node.source], dims)[2]:
        return None
    source = build.cast(node.source, torch.promote_types(node.dtype, torch.float32))
    return _as_part(build, _sums(build, [source], dims)[0], node)


TRAINING_NORM_REWRITES: dict[str, list[Rewrite]] = {"getitem": [_part], SUM: [_sum_over_batch]}
