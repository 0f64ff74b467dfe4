"""Variances and norms. Where their statistics cover no padding, they stay the ops that the passes know."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from compiler.ir.graph import Node
from compiler.ir.layout import size_along
from compiler.ir.sizes import apply
from compiler.padding.dims import Padded, compact_dims, parts
from compiler.padding.padder import Padder, Rule, changed, each, tensors_of
from compiler.padding.reductions import as_result, count_of, mean_of, mean_of_masked, reduced_axes, reduced_dims
from compiler.passes.long_rows import LONG_ROW
from compiler.passes.parts import BATCH_NORMS, inverse_std, normalize

_PIECES = range(16, 1025)  # The lengths that one program reduces twice for the cost of one read.


def moments(padder: Padder, x: Padded, axes: Sequence[int]) -> tuple[Padded, Padded]:
    """The mean and the biased variance. They keep the rank, and are at least float32."""
    return _moments_of_masked(padder, padder.masked_for_all(x, axes), axes)


def _moments_of_masked(padder: Padder, x: Padded, axes: Sequence[int]) -> tuple[Padded, Padded]:
    x, within, (*outer, last) = replace(x, node=padder.build.widen(x.node)), None, sorted(axes)
    if outer and size_along(x.node.shape, axes) >= LONG_ROW and x.node.shape[last] in _PIECES:
        # The law of total variance: the variance of the pieces' means plus the mean of their variances.
        (x, within), axes = _moments_of_masked(padder, x, [last]), outer
    mean = mean_of_masked(padder, x, axes)
    gap = padder.compute("sub", x.node, mean.node)
    square = padder.build.make("aten.pow.Tensor_Scalar", gap.shape, gap.dtype, gap, 2)
    return mean, mean_of(
        padder, replace(x, node=padder.compute("add", square, within.node) if within else square), axes
    )


def _variance(padder: Padder, node: Node, args: Any) -> Padded:
    x, axes = args.self, reduced_axes(node, args)
    dims, correction = reduced_dims(x, axes, args.keepdim), 1 if args.correction is None else args.correction
    if not padder.padded_axes(x, axes):
        padder.insist_fixed(node, correction)
        return padder.same(node, args, dims if node.is_tensor else [dims, dims])
    if x.node.dtype.is_complex:
        raise padder.refuse(node, [x.dims[axis] for axis in axes])
    (mean, variance), count = moments(padder, x, axes), count_of(x, axes)
    spread = variance.node
    if correction != 0:
        spread = padder.compute("div", padder.compute("mul", spread, count), apply("max", count - correction, 0))
    if node.op.startswith("aten.std"):
        spread = padder.build.unary("sqrt", spread)
    if node.is_tensor:
        return as_result(padder, spread, node.type, dims)
    return parts([as_result(padder, value, _types(node)[0], dims) for value in (spread, mean.node)])


def _types(node: Node) -> Any:
    assert isinstance(node.result, tuple)
    return node.result


def _with_parameters(padder: Padder, args: Any, axes: Sequence[int]) -> Any:
    """The arguments with compact parameters, and the input compact along the axes that those cover."""
    found = {key: padder.compact(x, axes if key == "input" else None) for key, x in tensors_of(args).items()}
    return changed(args, found)


def _normalized(
    padder: Padder, args: Any, x: Padded, axes: Sequence[int], shape: Sequence[int]
) -> tuple[Node, Node, Node, Node]:
    """The result, the mean, the inverse deviation and the variance.

    `x` is masked with zeros, and the parameters broadcast in `shape`.
    """
    mean, variance = (each.node for each in _moments_of_masked(padder, x, axes))
    eps = padder.at(getattr(args, "eps", getattr(args, "epsilon", None)))
    given = {"weight": args.weight and args.weight.node, "bias": args.bias and args.bias.node, "eps": eps}
    result = normalize(padder.build, x.node, mean, variance, list(shape), given)
    return result, mean, inverse_std(padder.build, variance, eps), variance


def _as_parts(padder: Padder, node: Node, values: Sequence[Node], dims: Sequence[Any]) -> list[Padded]:
    return [as_result(padder, *row) for row in zip(values, _types(node), dims, strict=False)]


def _layer_norm(padder: Padder, node: Node, args: Any) -> Padded:
    axes = range(args.input.rank - len(args.normalized_shape), args.input.rank)
    args = _with_parameters(padder, args, axes if args.weight or args.bias else ())
    x = args.input
    dims = [x.dims, *[reduced_dims(x, list(axes), True)] * 2]
    if not padder.padded_axes(x, axes):
        return padder.same(node, args, dims)
    x = padder.masked_for_all(x, axes)
    return parts(_as_parts(padder, node, _normalized(padder, args, x, axes, x.node.shape[axes[0] :]), dims))


def _group_norm(padder: Padder, node: Node, args: Any) -> Padded:
    x, groups = args.input, padder.at(args.group)
    padder.insist_fixed(node, x.dims[1], args.group)
    dims = [x.dims, *[[x.dims[0], (groups,)]] * 2]
    if not padder.padded_axes(x, range(2, x.rank)):
        return padder.same(node, args, dims)
    x = padder.masked_for_all(x, range(2, x.rank))
    build, (batch, channels, *area) = padder.build, x.node.shape
    shape = [batch, groups, channels // groups, *area]
    grouped = Padded(build.reshape(x.node, shape), [x.dims[0], (groups,), (shape[2],), *x.dims[2:]])
    values = _normalized(padder, args, grouped, range(2, len(shape)), [*shape[1:3], *[1] * len(area)])
    return parts(_as_parts(padder, node, values, dims))


def _batch_norm(padder: Padder, node: Node, args: Any) -> Padded:
    args = _with_parameters(padder, args, [1])
    x, dims = args.input, [args.input.dims, *compact_dims(node.result)[1:]]
    axes = [0, *range(2, x.rank)]
    if not (getattr(args, "training", False) and padder.padded_axes(x, axes)):
        return padder.same(node, args, dims)
    updates = node.op.endswith("_functional.default")
    if not updates and getattr(args, "running_mean", None):
        raise padder.refuse(node, [x.dims[axis] for axis in axes])
    x = padder.masked_for_all(x, axes)
    *values, variance = _normalized(padder, args, x, axes, [x.node.shape[1], *[1] * (x.rank - 2)])
    if updates:
        count = count_of(x, axes)
        unbiased = padder.compute("div", padder.compute("mul", variance, count), count - 1)
        for running, seen in ((args.running_mean, values[1]), (args.running_var, unbiased)):
            old = padder.compute("mul", padder.build.widen(running.node), 1 - args.momentum)
            new = padder.compute("mul", padder.build.reshape(seen, old.shape), args.momentum)
            values.append(padder.compute("add", old, new))
    found = _as_parts(padder, node, values, dims)
    return parts([*found, *[padder.refuse(node, x.dims)] * (len(dims) - len(found))])


NORM_RULES: dict[str, Rule] = {
    **each("var.correction std.correction var_mean.correction", _variance),
    **each("native_layer_norm", _layer_norm),
    **each("native_group_norm", _group_norm),
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
}
