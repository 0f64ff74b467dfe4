"""Views that only strides can describe. They get their lowering here, since the importer needs fixed sizes for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compiler.ir.graph import Node
from compiler.ir.layout import dense_strides
from compiler.padding.dims import Dim, Padded
from compiler.padding.padder import Padder, Rule, each


def _view(padder: Padder, node: Node, x: Padded, dims: Sequence[Dim], strides: Sequence[int], offset: int) -> Padded:
    """`strides` and `offset` are those for a contiguous source."""
    shape, dense = list(padder.at(node.shape)), list(dense_strides(x.node.shape))
    geometry = {"shape": shape, "strides": list(strides), "offset": offset, "source_strides": dense}
    return Padded(padder.build.make("nbtune.strided", shape, node.dtype, source=x.node, **geometry), dims)


def _unfold(padder: Padder, node: Node, args: Any) -> Padded:
    padder.insist_fixed(node, args.step)
    if not args.self.rank:
        return padder.same(node, args)
    axis = args.dimension % args.self.rank
    x = padder.compact(args.self, [axis])
    dims, strides = [*x.dims, (node.shape[-1],)], list(dense_strides(x.node.shape))
    strides.append(strides[axis])
    dims[axis], strides[axis] = (node.shape[axis],), strides[axis] * padder.at(args.step)
    return _view(padder, node, x, dims, strides, 0)


def _diagonal(padder: Padder, node: Node, args: Any) -> Padded:
    padder.insist_fixed(node, args.offset)
    rows, columns, offset = args.dim1 % args.self.rank, args.dim2 % args.self.rank, padder.at(args.offset)
    x = padder.compact(args.self, [rows, columns])
    dense, others = dense_strides(x.node.shape), [axis for axis in range(x.rank) if axis not in (rows, columns)]
    dims = [*(x.dims[axis] for axis in others), (node.shape[-1],)]
    strides = [*(dense[axis] for axis in others), dense[rows] + dense[columns]]
    return _view(padder, node, x, dims, strides, abs(offset) * dense[columns if offset > 0 else rows])


STRIDED_RULES: dict[str, Rule] = {**each("unfold", _unfold), **each("diagonal", _diagonal)}
