"""The losses that are not decomposed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from compiler.ir.graph import Node
from compiler.ir.layout import dense_strides
from compiler.padding.dims import Padded, compact_dims
from compiler.padding.padder import Padder, Rule, each, tensors_of
from compiler.padding.reductions import as_result, mean_of

_NO_REDUCTION, _MEAN = 0, 1


def _elementwise(padder: Padder, node: Node, args: Any) -> Padded:
    """Binary cross entropy checks that its operands are probabilities, which zero is."""
    named, shape = tensors_of(args), node.source.shape
    operands, dims = padder.broadcast(list(named.values()), shape)
    given = {name: padder.masked(x, 0) for name, x in zip(named, operands, strict=True)}
    if args.reduction == _NO_REDUCTION:
        return padder.same(node, args, dims, **given)
    like = replace(node.type, shape=shape, strides=dense_strides(padder.at(shape)))
    losses = padder.make(node.op, like, dims, **vars(args) | given | {"reduction": _NO_REDUCTION})
    if args.reduction == _MEAN:
        return as_result(padder, mean_of(padder, losses, range(len(dims))).node, node.type, [])
    return padder.make("aten.sum.default", node.type, [], padder.masked(losses, 0))


def _pixel_likelihood(padder: Padder, node: Node, args: Any) -> Padded:
    padder.insist_fixed(node, args.self.dims[1], args.ignore_index)
    target = padder.masked(padder.compact(args.target), args.ignore_index)
    return padder.same(node, args, compact_dims(node.result), self=padder.compact(args.self), target=target)


LOSS_RULES: dict[str, Rule] = {
    **each("binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss", _elementwise),
    **each("nll_loss2d_forward", _pixel_likelihood),
}
