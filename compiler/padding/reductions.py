"""Ops that mix the values of a row. The padding is masked with their identity, and a mean divides by the true count."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from compiler.ir.graph import Node, TensorType
from compiler.ir.sizes import Extent
from compiler.padding.dims import Dim, Padded
from compiler.padding.padder import Padder, Rule, each, size_of


def lowest(dtype: torch.dtype) -> Any:
    return -math.inf if dtype.is_floating_point else False if dtype == torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> Any:
    return math.inf if dtype.is_floating_point else True if dtype == torch.bool else torch.iinfo(dtype).max


def reduced_axes(node: Node, args: Any) -> list[int]:
    rank, axes = args.self.rank, getattr(args, "dim", None)
    if not rank or (axes == [] and node.op.endswith(".dims")):  # To every other op, an empty list means all.
        return []
    return [axis % rank for axis in ([axes] if isinstance(axes, int) else axes or range(rank))]


def reduced_dims(x: Padded, axes: list[int], keeps: bool) -> list[Dim]:
    return [(1,) if axis in axes else dim for axis, dim in enumerate(x.dims) if keeps or axis not in axes]


def _with_identity(identity: Callable[[torch.dtype], Any]) -> Rule:
    def rule(padder: Padder, node: Node, args: Any) -> Padded:
        axes = reduced_axes(node, args)
        x = padder.masked(args.self, identity(args.self.node.dtype), axes)
        return padder.same(node, args, reduced_dims(x, axes, getattr(args, "keepdim", False)), self=x)

    return rule


def count_of(x: Padded, axes: Sequence[int]) -> Extent:
    return size_of((1, *(factor for axis in axes for factor in x.dims[axis])))


def mean_of(padder: Padder, x: Padded, axes: Sequence[int]) -> Padded:
    """Keeps the rank, and is at least a float32."""
    return mean_of_masked(padder, padder.masked(x, 0, axes), axes)


def mean_of_masked(padder: Padder, x: Padded, axes: Sequence[int]) -> Padded:
    total = padder.build.reduce("aten.sum.dim_IntList", padder.build.widen(x.node), axes)
    return Padded(padder.compute("div", total, count_of(x, axes)), reduced_dims(x, list(axes), True))


def as_result(padder: Padder, value: Node, like: TensorType, dims: Sequence[Dim]) -> Padded:
    """With the shape and dtype of a symbolic type."""
    return Padded(padder.build.cast(padder.build.reshape(value, padder.at(like.shape)), like.dtype), dims)


def _mean(padder: Padder, node: Node, args: Any) -> Padded:
    x, axes = args.self, reduced_axes(node, args)
    dims = reduced_dims(x, axes, getattr(args, "keepdim", False))
    if not padder.padded_axes(x, axes):
        return padder.same(node, args, dims)
    mean = mean_of(padder, replace(x, node=padder.build.cast(x.node, node.dtype)), axes)
    return as_result(padder, mean.node, node.type, dims)


def _vector_norm(padder: Padder, node: Node, args: Any) -> Padded:
    padder.insist_fixed(node, args.ord)
    return _with_identity(lambda dtype: math.inf if padder.at(args.ord) < 0 else 0)(padder, node, args)


def _histogram(padder: Padder, node: Node, args: Any) -> Padded:
    """What lies outside its range is not counted."""
    padder.insist_fixed(node, args.bins, args.min, args.max)
    outside = highest(args.self.node.dtype)
    if not padder.at(args.min) < padder.at(args.max) < outside:
        raise padder.refuse(node, args.self.dims)
    return padder.same(node, args, self=padder.masked(args.self, outside))


def _softmax(padder: Padder, node: Node, args: Any) -> Padded:
    return padder.same(node, args, args.self.dims, self=padder.masked(args.self, -math.inf, [args.dim]))


def _scan(padder: Padder, node: Node, args: Any) -> Padded:
    """The padding comes after all true elements."""
    x = padder.compact(args.self, [args.dim])
    return padder.same(node, args, x.dims if node.is_tensor else [x.dims, x.dims], self=x)


REDUCTION_RULES: dict[str, Rule] = {
    **each("sum sum.dim_IntList any any.dim any.dims", _with_identity(lambda dtype: 0)),
    **each("prod prod.dim_int all all.dim all.dims", _with_identity(lambda dtype: 1)),
    **each("amax max", _with_identity(lowest)),
    **each("amin min", _with_identity(highest)),
    **each("mean mean.dim", _mean),
    **each("_softmax _safe_softmax _log_softmax", _softmax),
    **each("cumsum cumprod logcumsumexp cummax cummin", _scan),
    **each("linalg_vector_norm", _vector_norm),
    **each("histc", _histogram),
}
