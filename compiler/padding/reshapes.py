"""Reshapes and transposes. Most move nothing, and only regroup the factors of padded dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from compiler.ir.graph import Node
from compiler.ir.sizes import Extent
from compiler.padding.dims import Dim, Padded
from compiler.padding.padder import Padder, Rule, each, size_of


def reshape(padder: Padder, x: Padded, shape: Sequence[Extent]) -> Padded:
    if (dims := _regrouped(padder, x.dims, shape)) is not None:
        return Padded(padder.build.reshape(x.node, padder.at(list(shape))), dims)
    return _looked_up(padder, x, shape)


def _regrouped(padder: Padder, source: Sequence[Dim], shape: Sequence[Extent]) -> list[Dim] | None:
    """None unless each element stays where it is.

    A tensor is a row of runs, each with its true elements first. The bucket's sizes show which runs make up each
    dimension, and conditions confirm that for a call's.
    """
    runs, dims, equal = list(padder.joined(factor for dim in source for factor in dim)), list[Dim](), []
    for size in reversed(shape):
        wanted, factors = padder.at(size), list[Extent]()
        if not padder.is_padded((size,)):  # It is the inner part of a run.
            if wanted > 1 and (not runs or padder.at(runs[-1]) % wanted):
                return None
            if wanted > 1:
                outer = runs[-1] // wanted
                equal.append((outer * wanted, runs[-1]))
                runs[-1:] = [outer] if padder.at(outer) > 1 else []
                equal += [] if padder.at(outer) > 1 else [(outer, 1)]
            dims.append((size,))
            continue
        while wanted > 1:
            if not runs or (wanted % (run := padder.at(runs[-1])) and run % wanted):
                return None
            if wanted >= run:
                factors.insert(0, runs.pop())
            else:
                factors.insert(0, wanted)
                equal.append((runs[-1] // wanted * wanted, runs[-1]))
                runs[-1] //= wanted
            wanted //= padder.at(factors[0])
        equal.append((size_of(tuple(factors)), size))
        dims.append((size,) if len(factors) == 1 else padder.joined(factors))
    return dims[::-1] if padder.assume_equal(equal) else None


def _looked_up(padder: Padder, x: Padded, shape: Sequence[Extent]) -> Padded:
    """Each element is fetched by its number in the flattened tensor. Equal dimensions at both ends are left alone."""
    sizes, first, last = [size_of(dim) for dim in x.dims], 0, 0
    most = min(len(sizes), len(shape)) - 1
    while first < most and sizes[first] == shape[first]:
        first += 1
    while first + last < most and sizes[-1 - last] == shape[-1 - last]:
        last += 1
    before, after, middle = x.dims[:first], x.dims[x.rank - last :], shape[first : len(shape) - last]
    flat = padder.joined(factor for dim in x.dims[first : x.rank - last] for factor in dim)
    flat_shape = [math.prod(padder.at(dim)) for dim in (*before, flat, *after)]
    number, device = padder.number(0, device=x.node.type.device), x.node.type.device
    for axis, size in enumerate(middle):
        digit = padder.along(padder.build.arange(padder.at(size), device), axis, len(middle))
        number = padder.compute("add", digit, padder.compute("mul", number, size))
    index = padder.position_in(flat, padder.build.reshape(number, [number.type.numel]))
    found = padder.take(Padded(padder.build.reshape(x.node, flat_shape), [*before, flat, *after]), first, index, 0)
    return Padded(
        padder.build.reshape(found.node, padder.at(list(shape))), [*before, *((size,) for size in middle), *after]
    )


def _reshape(padder: Padder, node: Node, args: Any) -> Padded:
    return reshape(padder, args.self, node.shape)


def _permute(padder: Padder, node: Node, args: Any) -> Padded:
    order = list(getattr(args, "dims", range(args.self.rank)))
    if not hasattr(args, "dims") and len(order) > 1:
        first, second = getattr(args, "dim0", 0), getattr(args, "dim1", 1)
        order[first], order[second] = order[second], order[first]
    return padder.same(node, args, [args.self.dims[axis] for axis in order])


def _expand(padder: Padder, node: Node, args: Any) -> Padded:
    [x], dims = padder.broadcast([args.self], node.shape)
    return padder.same(node, args, dims, self=x, size=list(node.shape))


def _repeat(padder: Padder, node: Node, args: Any) -> Padded:
    """The copies lie side by side with their padding."""
    dims = [*[(1,)] * (len(node.shape) - args.self.rank), *args.self.dims]
    return padder.same(
        node, args, [padder.joined([count, *dim]) for count, dim in zip(args.repeats, dims, strict=True)]
    )


def _reinterpret(padder: Padder, node: Node, args: Any) -> Padded:
    """A view as another dtype changes the last dimension at most."""
    x = padder.compact(args.self, [-1])
    kept = min(x.rank, len(node.shape)) - (x.rank == len(node.shape))
    return padder.same(node, args, [*x.dims[:kept], *((size,) for size in node.shape[kept:])], self=x)


RESHAPE_RULES: dict[str, Rule] = {
    **each("view.dtype view_as_real view_as_complex", _reinterpret),
    **each("view _unsafe_view reshape _reshape_alias unsqueeze squeeze squeeze.dim squeeze.dims", _reshape),
    **each("permute t transpose.int", _permute),
    **each("expand", _expand),
    **each("repeat", _repeat),
}
