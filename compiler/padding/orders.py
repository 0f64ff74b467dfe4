"""Ops that compare the elements of a row. Of equal ones the first wins, and so a true one wins over the padding."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from compiler.ir.graph import Node
from compiler.ir.layout import dense_strides
from compiler.padding.dims import Padded, parts
from compiler.padding.padder import Padder, Rule, each
from compiler.padding.reductions import count_of, highest, lowest, reduced_dims
from compiler.padding.reshapes import reshape
from compiler.padding.slices import narrow


def _extreme(padder: Padder, node: Node, args: Any) -> Padded:
    x, axes = args.self, list(range(args.self.rank)) if args.dim is None else [args.dim % args.self.rank]
    dims, fill = reduced_dims(x, axes, args.keepdim), (lowest if "max" in node.op else highest)(x.node.dtype)
    if args.dim is not None:
        x = padder.masked(padder.compact(x, axes), fill, axes)
        return padder.same(node, args, dims if node.is_tensor else [dims, dims], self=x)
    flat = padder.masked(padder.compact(reshape(padder, x, [count_of(x, axes)])), fill)
    found = padder.build.make(node.op, (), node.dtype, flat.node, 0)
    return Padded(padder.build.reshape(found, node.shape), dims)


def _sorted(padder: Padder, x: Padded, axis: int, descending: bool, types: Any) -> Padded:
    """NaN counts as the largest value."""
    dtype = x.node.dtype
    last = lowest(dtype) if descending else math.nan if dtype.is_floating_point else highest(dtype)
    x = padder.masked(padder.compact(x, [axis]), last, [axis])
    given = {"self": x.node, "stable": True, "dim": axis, "descending": descending}
    return Padded(padder.build.add(Node("aten.sort.stable", given, types, padder.build.origin)), [x.dims, x.dims])


def _sort(padder: Padder, node: Node, args: Any) -> Padded:
    if not padder.padded_axes(args.self, [args.dim]):
        return padder.same(node, args, [args.self.dims] * 2)
    return _sorted(padder, args.self, args.dim, args.descending, padder.at(node.result))


def _topk(padder: Padder, node: Node, args: Any) -> Padded:
    """Along a padded axis it is a sort, since `topk` may take any of equal elements."""
    x = args.self
    if not padder.padded_axes(x, [args.dim]):
        dims = [(args.k,) if axis == args.dim % x.rank else dim for axis, dim in enumerate(x.dims)]
        return padder.same(node, args, [dims, dims], sorted=args.sorted or padder.varies(args.k))
    layout = {"shape": x.node.shape, "strides": dense_strides(x.node.shape)}
    whole = _sorted(padder, x, args.dim, args.largest, tuple(replace(each, **layout) for each in node.result))  # type: ignore[union-attr,type-var]
    return parts([narrow(padder, part, args.dim, 0, args.k) for part in padder.results(whole)])


def _search(padder: Padder, node: Node, args: Any) -> Padded:
    name = "boundaries" if "bucketize" in node.op else "sorted_sequence"
    row, x = padder.compact(getattr(args, name)), args.self
    if getattr(args, "sorter", None):
        raise padder.refuse(node, row.dims, x.dims)
    x = padder.compact(x, range(row.rank - 1))
    found = padder.same(node, args, x.dims, self=x, **{name: padder.masked(row, highest(row.node.dtype), [-1])})
    if not padder.is_padded(row.dims[-1]):
        return found
    return replace(found, node=padder.compute("minimum", found.node, row.dims[-1][0]))


ORDER_RULES: dict[str, Rule] = {
    **each("argmax argmin max.dim min.dim", _extreme),
    **each("sort sort.stable", _sort),
    **each("topk", _topk),
    **each("searchsorted.Tensor bucketize.Tensor", _search),
}
