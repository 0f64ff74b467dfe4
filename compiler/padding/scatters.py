"""Writes by index. An update in the padding adds zero, or repeats the last true one, or goes to a spare slice."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from compiler.ir.graph import Node
from compiler.padding.dims import Dim, Padded
from compiler.padding.lookups import safe_indices
from compiler.padding.padder import Padder, Rule, each
from compiler.padding.slices import narrow


def _indices(padder: Padder, given: Padded, x: Padded, axis: int, wraps: bool = False) -> Padded:
    return safe_indices(padder, padder.compact(given), x.dims[axis][0], wraps)


def _with_spare_slice(padder: Padder, node: Node, args: Any, x: Padded, index: Padded, **changes: Any) -> Padded:
    build, axis = padder.build, args.dim % x.rank
    room = x.node.shape[axis]
    wider = build.cat([x.node, build.slice(x.node, axis, 0, 1)], axis)
    given = vars(args) | changes | {"self": wider, "index": padder.masked(index, room)}
    written = padder.make(node.op, wider.type, x.dims, **given)
    return replace(x, node=build.slice(written.node, axis, 0, room))


def _scatter(padder: Padder, node: Node, args: Any) -> Padded:
    """Each element has an index of its own."""
    x = padder.compact(args.self)
    index = _indices(padder, args.index, x, args.dim)
    if "src" in node.args:
        updates = padder.compact(args.src)
        for axis, (size,) in enumerate(index.dims):
            updates = updates if updates.dims[axis] == (size,) else narrow(padder, updates, axis, 0, size)
    else:
        value = padder.number(args.value, node.dtype, node.type.device)
        updates = replace(index, node=padder.build.expand(value, index.node.shape))
    if "scatter_add" in node.op:
        return padder.same(node, args, self=x, index=index, src=padder.masked(updates, 0))
    changes = {"src": updates} if "src" in node.args else {}
    others = [axis for axis in padder.padded_axes(index) if axis != args.dim % x.rank]
    if "reduce" in node.args or any(index.dims[axis] != x.dims[axis] for axis in others):
        padder.insist_fixed(node, getattr(args, "value", 0))
        return _with_spare_slice(padder, node, args, x, index, **changes)
    index = padder.extended(index, [args.dim])
    if not changes and not padder.varies(args.value):
        return padder.same(node, args, self=x, index=index)
    return padder.make("aten.scatter.src", node.type, x.dims, x, args.dim, index, padder.extended(updates, [args.dim]))


def _scatter_slices(padder: Padder, node: Node, args: Any) -> Padded:
    """A vector holds the index of each slice."""
    padder.insist_fixed(node, getattr(args, "alpha", 1))
    x = padder.compact(args.self)
    index = _indices(padder, args.index, x, args.dim, wraps="index_fill" in node.op)
    if "index_fill" in node.op:
        padder.insist_fixed(node, args.value)
        return padder.same(node, args, self=x, index=padder.extended(index))
    source = padder.compact(args.source)
    if "index_add" in node.op:
        return padder.same(node, args, self=x, index=index, source=padder.masked(source, 0, [args.dim]))
    if "index_reduce" in node.op:
        return _with_spare_slice(padder, node, args, x, index, source=source)
    return padder.same(node, args, self=x, index=padder.extended(index), source=padder.extended(source, [args.dim]))


def _index_put(padder: Padder, node: Node, args: Any) -> Padded:
    x, values = padder.compact(args.self), padder.compact(args.values)
    given = {axis: padder.compact(index) for axis, index in enumerate(args.indices) if index}
    if any(index.node.dtype in (torch.bool, torch.uint8) for index in given.values()):
        if len(given) > 1 or values.node.type.numel > 1:  # Then it matters how many the mask picks.
            raise padder.refuse(node, [index.dims for index in given.values()], x.dims)
        return padder.same(node, args, self=x, indices=[given.get(axis) for axis in range(len(args.indices))])
    given = {axis: _indices(padder, index, x, axis, wraps=True) for axis, index in given.items()}
    dims, shared = _update_dims(padder, x, given)
    if args.accumulate:
        shape = [padder.at(size) for (size,) in dims]
        spread = padder.build.expand(
            padder.build.reshape(values.node, values.node.shape[-len(shape) :] if shape else ()), shape
        )
        values = padder.masked(Padded(spread, dims), 0, shared)
    else:
        values = padder.extended(values, [axis - len(dims) for axis in shared if len(dims) - axis <= values.rank])
        given = {axis: padder.extended(index) for axis, index in given.items()}
    return padder.same(
        node, args, self=x, indices=[given.get(axis) for axis in range(len(args.indices))], values=values
    )


def _update_dims(padder: Padder, x: Padded, indices: dict[int, Padded]) -> tuple[list[Dim], range]:
    """With the axes that come from the indices. If the indexed axes are apart, those are the first."""
    rank, axes = max(index.rank for index in indices.values()), list(indices)
    shared: list[Dim] = [
        max((index.dims[axis] for index in indices.values() if index.rank >= -axis), key=padder.at)
        for axis in range(-rank, 0)
    ]
    first = axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0
    plain = [dim for axis, dim in enumerate(x.dims) if axis not in indices]
    return [*plain[:first], *shared, *plain[first:]], range(first, first + rank)


SCATTER_RULES: dict[str, Rule] = {
    **each("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two", _scatter),
    **each("index_add index_copy index_reduce index_fill.int_Scalar index_fill.int_Tensor", _scatter_slices),
    **each("index_put _unsafe_index_put", _index_put),
}
