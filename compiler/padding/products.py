"""GEMMs and attention. Both operands are masked along the inner dimension, since zero times NaN is NaN."""

from __future__ import annotations

import math
from typing import Any

import torch

from compiler.ir.graph import Node
from compiler.padding.dims import Padded
from compiler.padding.keys import is_made_from, is_softmax, origin
from compiler.padding.padder import Padder, Rule, each
from compiler.passes.masks import hidden_by

_LONG_SEQUENCE = 1024  # Beyond it, the keys are made compact, so that attention skips whole tiles of padding.


def _gemm(padder: Padder, node: Node, args: Any) -> Padded:
    names = ("mat1", "mat2") if "addmm" in node.op else ("self", "mat2")
    operands, dims = padder.broadcast([getattr(args, name) for name in names], node.shape, skip=2)
    (left, right), _ = padder.aligned(operands, [-1, -2])
    changes = {}
    if "addmm" in node.op and (axes := [axis - args.self.rank for axis in padder.padded_axes(args.self)]):
        changes["self"] = padder.compact(args.self)
        left, right = padder.compact(left, {-2} & {*axes}), padder.compact(right, {-1} & {*axes})
    dims[-2:] = left.dims[-2], right.dims[-1]
    if is_softmax(left.node):  # A mask would hide handwritten attention from fusion.
        right = _finite(padder, node.args["mat2"], right)
    else:
        left, right = padder.masked(left, 0, [-1]), padder.masked(right, 0, [-2])
    if padder.varies([getattr(args, "alpha", 1), getattr(args, "beta", 1)]):
        product = padder.make("aten.mm.default", node.type, dims, left, right)
        return Padded(_scaled_sum(padder, product.node, changes.get("self", args.self).node, args), dims)
    return padder.same(node, args, dims, **changes, **dict(zip(names, (left, right), strict=True)))


def _finite(padder: Padder, given: Node, x: Padded) -> Padded:
    """Keys or values, whose node in the symbolic graph is `given`."""
    masked = padder.masked_early.get(origin(given, padder.varies))
    return x if masked and is_made_from(x.node, masked) else padder.masked(x, 0, [-2])


def _scaled_sum(padder: Padder, product: Node, addend: Node, args: Any) -> Node:
    """With a `beta` of zero, not even a NaN of the addend shows."""
    widen = padder.build.widen if product.dtype.is_floating_point else lambda x: x
    is_added = padder.compute("ne", padder.number(args.beta, widen(addend).dtype, addend.type.device), 0)
    addend = padder.where(is_added, padder.compute("mul", widen(addend), args.beta), 0)
    total = padder.compute("add", padder.compute("mul", widen(product), args.alpha), addend)
    return padder.build.cast(total, product.dtype)


def _attention(padder: Padder, node: Node, args: Any) -> Padded:
    padder.insist_fixed(node, args.scale, args.query.dims[-1])
    query, key, value, mask, is_causal = args.query, args.key, args.value, args.mask, args.is_causal
    if mask or is_causal:
        query, mask = padder.compact(query, [-2]), mask and padder.compact(mask, range(-min(mask.rank, 2), 0))
    if mask or is_causal or key.node.shape[-2] > _LONG_SEQUENCE:
        key, value = (padder.compact(each, [-2]) for each in (key, value))
    (key, value), columns = padder.aligned([key, value], [-2, -2])
    (query, key, value, *masks), dims = padder.broadcast([query, key, value, *filter(None, [mask])], node.shape, skip=2)
    dims[-2:], mask = (query.dims[-2], value.dims[-1]), next(iter(masks), None)
    if padder.is_padded(columns):
        if mask and not is_causal and (hidden := hidden_by(mask.node, query.node.shape[-2], key.node.shape[-2])):
            mask, is_causal = None, hidden == "future"
        # In causal order, a true query sees no key that lies past the true queries.
        if not (is_causal and padder.assume_equal([(query.dims[-2][0], columns[0])])):
            mask, is_causal = hiding_padding(padder, query, key, mask, is_causal), False
    key, value = _finite(padder, node.args["key"], key), _finite(padder, node.args["value"], value)
    return padder.same(node, args, dims, query=query, key=key, value=value, mask=mask, is_causal=is_causal)


def hiding_padding(padder: Padder, query: Padded, key: Padded, mask: Padded | None, is_causal: bool) -> Any:
    """One attention mask that hides the keys in the padding, and whatever `mask` and `is_causal` hide."""
    device = key.node.type.device
    seen = padder.along(padder.is_true(key.dims[-2], device), -1, key.rank)
    if is_causal:
        rows, columns = (padder.build.arange(each.node.shape[-2], device) for each in (query, key))
        seen = padder.compute("logical_and", seen, padder.compute("ge", padder.along(rows, 0, 2), columns))
    return (
        seen if mask is None else padder.where(seen, mask.node, False if mask.node.dtype == torch.bool else -math.inf)
    )


def _grouped_gemm(padder: Padder, node: Node, args: Any) -> Padded:
    """The last group takes the rows in the padding."""
    padder.insist_fixed(node, args.mat2.dims, args.offs.dims)
    return padder.same(node, args, self=padder.compact(args.self))


PRODUCT_RULES: dict[str, Rule] = {
    **each("mm bmm addmm", _gemm),
    "nbtune.attention.default": _attention,
    "nbtune.grouped_mm.default": _grouped_gemm,
}
