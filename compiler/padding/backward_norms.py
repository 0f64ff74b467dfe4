"""The gradients of layer and batch norms. Their sums leave the padding out, and their means take the true count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compiler.ir.graph import Node
from compiler.ir.layout import collapsed
from compiler.padding.dims import Dim, Padded, compact_dims, parts
from compiler.padding.padder import Padder, Rule, each, size_of
from compiler.passes.parts import inverse_std


def _sum(padder: Padder, term: Node, dims: Sequence[Dim], axes: Sequence[int]) -> Node:
    masked = padder.masked(Padded(term, dims), 0, axes).node
    return padder.build.reduce("aten.sum.dim_IntList", masked, axes) if axes else masked


def _per_element(padder: Padder, total: Node, dims: Sequence[Dim], axes: Sequence[int]) -> Node:
    return padder.compute("div", total, size_of(tuple(factor for axis in axes for factor in dims[axis])))


def _as_parts(padder: Padder, node: Node, gradients: Sequence[Node], dims: Sequence[Dim]) -> Padded:
    """Those of the input, which has these `dims`, of the weight and of the bias."""
    assert isinstance(node.result, tuple)
    build, places = padder.build, [dims, *compact_dims(node.result)[1:]]
    return parts(
        [
            Padded(build.cast(build.reshape(found, padder.at(like.shape)), like.dtype), place) if like else None
            for found, like, place in zip(gradients, node.result, places, strict=True)
        ]
    )


def _layer_norm(padder: Padder, node: Node, args: Any) -> Padded:
    build, rank = padder.build, args.input.rank
    batch, row = list(range(rank - len(args.normalized_shape))), list(range(rank - len(args.normalized_shape), rank))
    operands = [padder.compact(x, row) for x in (args.grad_out, args.input, args.mean, args.rstd)]
    operands, dims = padder.broadcast(operands, node.source.shape)
    gradient, x, mean, rstd = (build.widen(x.node) for x in operands)
    terms = [build.binary("mul", gradient, build.binary("mul", build.binary("sub", x, mean), rstd)), gradient]
    sums = [_sum(padder, term, dims, batch) for term in terms]
    # Were it shared with the sums, it would be stored.
    below = build.binary("mul", build.binary("rsub", x, mean), rstd)
    if args.weight:
        gradient = build.binary("mul", gradient, padder.compact(args.weight).node)
    level, slope = (
        _per_element(padder, _sum(padder, term, dims, row), dims, row)
        for term in (gradient, build.binary("mul", gradient, below))
    )
    rest = build.binary("sub", build.binary("sub", gradient, level), build.binary("mul", below, slope))
    return _as_parts(padder, node, [build.binary("mul", rest, rstd), *sums], dims)


def _batch_norm(padder: Padder, node: Node, args: Any) -> Padded:
    build, axes = padder.build, [axis for axis in range(args.input.rank) if axis != 1]
    operands, dims = padder.broadcast([padder.compact(x, [1]) for x in (args.grad_out, args.input)], node.source.shape)
    gradient, x = (build.widen(x.node) for x in operands)

    def per_channel(vector: Padded) -> Node:
        return build.reshape(build.widen(padder.compact(vector).node), collapsed(x.shape, axes))

    if args.train:
        mean, rstd = per_channel(args.save_mean), per_channel(args.save_invstd)
    else:
        mean, rstd = per_channel(args.running_mean), inverse_std(build, per_channel(args.running_var), args.eps)
    terms = gradient, build.binary("mul", gradient, build.binary("sub", x, mean))
    total, moment = (_sum(padder, term, dims, axes) for term in terms)
    if args.train:
        slope = _per_element(padder, build.binary("mul", moment, build.binary("mul", rstd, rstd)), dims, axes)
        trend = build.binary("mul", build.binary("rsub", x, mean), slope)
        gradient = build.binary("add", gradient, build.binary("sub", trend, _per_element(padder, total, dims, axes)))
    scale = build.binary("mul", rstd, per_channel(args.weight)) if args.weight else rstd
    return _as_parts(
        padder, node, [build.binary("mul", gradient, scale), build.binary("mul", moment, rstd), total], dims
    )


NORM_RULES: dict[str, Rule] = {
    **each("native_layer_norm_backward", _layer_norm),
    **each("native_batch_norm_backward", _batch_norm),
}
