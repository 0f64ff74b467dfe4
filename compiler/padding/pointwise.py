"""Ops that mix no values, and those that make tensors. A number that varies becomes a tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from compiler.ir.graph import Node
from compiler.padding.dims import Padded, compact_dims
from compiler.padding.padder import Padder, Rule, changed, each, tensors_of

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_WITH_TENSORS = {
    **{
        f"aten.{name}.{overload}": f"aten.{name}.Tensor"
        for name in "add sub rsub mul div remainder fmod eq ne lt le gt ge lerp bitwise_and bitwise_or".split()  # noqa: SIM905
        for overload in ("Tensor", "Scalar")
    },
    **{f"aten.{name}.default": f"aten.{name}.Tensor" for name in ("clamp", "clamp_min", "clamp_max")},
    **dict.fromkeys(("aten.div.Tensor_mode", "aten.div.Scalar_mode"), "aten.div.Tensor_mode"),
    **dict.fromkeys(("aten.pow.Tensor_Scalar", "aten.pow.Scalar"), "aten.pow.Tensor_Tensor"),
    **dict.fromkeys(("aten.floor_divide.default", "aten.floor_divide.Scalar"), "aten.floor_divide.default"),
}
_TRUE_DIVISIONS = ("aten.div.Tensor", "aten.div.Scalar")


def _add_scaled(name: str) -> Callable[..., Node]:
    return lambda padder, x, left, right, value: padder.compute(
        "add", x, padder.compute("mul", padder.compute(name, left, right), value)
    )


_FORMULAS: dict[str, Callable[..., Node]] = {
    "aten.addcmul.default": _add_scaled("mul"),
    "aten.addcdiv.default": _add_scaled("div"),
    "aten.hardtanh.default": lambda padder, x, low, high: padder.compute(
        "minimum", padder.compute("maximum", x, low), high
    ),
    "aten.leaky_relu.default": lambda padder, x, slope: padder.where(
        padder.compute("gt", x, 0), x, padder.compute("mul", x, slope)
    ),
}
"""For ops that have no overload for tensors."""


def pointwise(padder: Padder, node: Node, args: Any) -> Padded:
    named = tensors_of(args)
    operands, dims = padder.broadcast(list(named.values()), node.shape)
    args = changed(args, dict(zip(named, operands, strict=True)))
    if node.op.split(".")[1] in _DIVISIONS and not node.dtype.is_floating_point and "other" in named:
        args.other = padder.masked(args.other, 1)  # A CPU raises at an integer's division by zero.
    if padder.varies(list(node.args.values())):
        return _with_tensors(padder, node, args, dims)
    return padder.same(node, args, dims)


def _with_tensors(padder: Padder, node: Node, args: Any, dims: list[Any]) -> Padded:
    """As eager does with a Python number: in float32 for a 16-bit result, and in the tensor's type for a comparison."""
    build, given = padder.build, dict(vars(args))
    if node.op not in _WITH_TENSORS and node.op not in _FORMULAS:
        raise padder.refuse(node, list(node.args.values()))
    dtype = torch.promote_types(node.dtype, torch.float32) if node.dtype.is_floating_point else node.dtype
    if node.dtype == torch.bool:
        dtype = torch.result_type(torch.empty(1, dtype=node.source.dtype, device="meta"), padder.at(given["other"]))
    for name, value in given.items():
        if isinstance(value, Padded):
            given[name] = build.cast(value.node, dtype)
        elif value is not None and name != "rounding_mode" and (name != "alpha" or padder.varies(value)):
            given[name] = padder.number(value, dtype, node.type.device)
    if node.op in _FORMULAS:
        return Padded(build.cast(_FORMULAS[node.op](padder, *given.values()), node.dtype), dims)
    if node.op in _TRUE_DIVISIONS and node.type.device == "cuda" and not isinstance(args.other, Padded):
        # There eager multiplies by the reciprocal, and a later `floor` can tell the difference.
        inverse = build.make("aten.reciprocal.default", (), dtype, given["other"])
        return Padded(build.cast(padder.compute("mul", given["self"], inverse), node.dtype), dims)
    if isinstance(given.get("alpha"), Node):
        scaled = "self" if "rsub" in node.op else "other"
        given[scaled] = padder.compute("mul", given[scaled], given.pop("alpha"))
    like = replace(node.type, dtype=torch.bool if node.dtype == torch.bool else dtype)
    return Padded(build.cast(padder.make(_WITH_TENSORS[node.op], like, dims, **given).node, node.dtype), dims)


def _masked_fill(padder: Padder, node: Node, args: Any) -> Padded:
    if not padder.varies(args.value):
        return pointwise(padder, node, args)
    (x, mask), dims = padder.broadcast([args.self, args.mask], node.shape)
    return padder.make(
        "aten.where.self", node.type, dims, mask, padder.number(args.value, node.dtype, node.type.device), x
    )


def _like(padder: Padder, node: Node, args: Any) -> Padded:
    """The result's elements are all alike, so they lie wherever those of a tensor of its shape do."""
    dims = (
        args.self.dims
        if node.op.endswith(("_like.default", "fill.Scalar", "zero.default"))
        else compact_dims(node.result)
    )
    value = next((getattr(args, name) for name in ("fill_value", "value", "s") if hasattr(args, name)), 0)
    if not padder.varies(value):
        return padder.same(node, args, dims)
    number = padder.number(value, node.dtype, node.type.device)
    return padder.make("aten.clone.default", node.type, dims, padder.build.expand(number, padder.at(node.shape)))


def _arange(padder: Padder, node: Node, args: Any) -> Padded:
    start, step = getattr(args, "start", 0), getattr(args, "step", 1)
    if not padder.varies([start, step]):
        return padder.same(node, args)
    steps = padder.build.arange(padder.at(node.shape[0]), node.type.device)
    steps = padder.build.cast(steps, torch.float64 if node.dtype.is_floating_point else torch.int64)
    values = padder.compute("add", padder.compute("mul", steps, step), start)
    return Padded(padder.build.cast(values, node.dtype), compact_dims(node.result))


def _triangle(padder: Padder, node: Node, args: Any) -> Padded:
    x = padder.compact(args.self, [-2, -1])
    if not padder.varies(args.diagonal):
        return padder.same(node, args, x.dims, self=x)
    rows, columns = (padder.build.arange(size, node.type.device) for size in x.node.shape[-2:])
    diagonal = padder.compute("sub", columns, padder.along(rows, 0, 2))
    kept = padder.compute("le" if "tril" in node.op else "ge", diagonal, args.diagonal)
    return replace(x, node=padder.where(kept, x.node, 0))


POINTWISE_RULES: dict[str, Rule] = {
    **each("_to_copy clone alias detach lift_fresh lift_fresh_copy copy fill.Tensor floor_divide", pointwise),
    **each("hardswish hardsigmoid hardtanh leaky_relu elu softplus mish threshold _prelu_kernel", pointwise),
    **each("gelu gelu_backward", pointwise),
    **each("rsub.Tensor rsub.Scalar __lshift__.Scalar __rshift__.Scalar masked_fill.Tensor", pointwise),
    **each("complex polar _conj _conj_physical _neg_view", pointwise),
    **each("masked_fill.Scalar", _masked_fill),
    **each("zeros ones full empty.memory_format empty_strided empty_permuted scalar_tensor fill.Scalar zero", _like),
    **each("new_zeros new_ones new_full new_empty new_empty_strided zeros_like ones_like full_like empty_like", _like),
    **each("arange arange.start arange.start_step", _arange),
    **each("tril triu", _triangle),
    "nbtune.recall": pointwise,
}
