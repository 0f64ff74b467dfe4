"""Pointwise ops. Each is a function of its arguments in schema order, promoted as torch promotes them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from compiler.ir.graph import Node
from compiler.lowering import functions as fn
from compiler.lowering.ops.rule import Lowering
from compiler.lowering.value import HALVES, Number, Value, constant, where

if TYPE_CHECKING:
    from compiler.lowering.evaluator import Site

_CONDITIONS = ("condition", "mask")
_SETTINGS = ("exponent", "decimals", "eps")  # Numbers that select a formula, and stay Python's.
FLOAT32_SIXTH = 0.1666666716337204
_CALL = 8  # The cost of a call into the math library.


def _promoted(node: Node) -> torch.dtype:
    """The dtype that a comparison's operands are promoted to."""
    stand_ins = [
        torch.empty([1] * bool(arg.shape), dtype=arg.dtype, device="meta") if isinstance(arg, Node) else arg
        for arg in node.args.values()
    ]
    return torch.result_type(*stand_ins) if len(stand_ins) == 2 else node.source.dtype


def _evaluate(
    site: Site, function: Callable[..., Value], dtype: torch.dtype, *, compares: bool = False, bitwise: bool = False
) -> Value:
    """Calls `function` with the op's arguments, of which tensors and numbers have become values of `dtype`."""

    def convert(name: str, arg: Any) -> Any:
        if isinstance(arg, Node):
            # A scalar held in a tensor keeps its range and precision, as a Python number does.
            keeps_precision = dtype in HALVES and not (compares or arg.shape or arg.dtype == dtype)
            wanted = torch.bool if name in _CONDITIONS else torch.float32 if keeps_precision else dtype
            value = site.operand(arg, wanted)
        elif isinstance(arg, Number) and name not in _SETTINGS:
            value = constant(_rounded(arg, dtype) if compares else arg, dtype)
        else:
            return arg
        return value.to(torch.int32) if dtype == torch.bool and not bitwise and name not in _CONDITIONS else value

    result = function(*(convert(name, arg) for name, arg in site.node.args.items()))
    return result if site.node.dtype in HALVES else result.to(site.node.dtype)


def _rounded(number: Number, dtype: torch.dtype) -> Number:
    if dtype not in HALVES:
        return number
    return torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype).item()


def arithmetic(function: Callable[..., Value], cost: int = 1, *, step: bool = False, bitwise: bool = False) -> Lowering:
    """An op computed in its result's dtype. A `step` is discontinuous. Booleans become integers unless `bitwise`."""
    return Lowering(
        "pointwise",
        lambda site: _evaluate(site, function, site.node.dtype, bitwise=bitwise),
        is_step=lambda node: step,
        cost=cost,
    )


def comparison(function: Callable[..., Value]) -> Lowering:
    return Lowering(
        "pointwise",
        lambda site: _evaluate(site, function, _promoted(site.node), compares=True),
        is_step=lambda node: True,
    )


def logical(function: Callable[..., Value]) -> Lowering:
    return Lowering("pointwise", lambda site: _evaluate(site, function, torch.bool, bitwise=True))


def _hard_gate(sixfold: Callable[[Value], Value], cost: int) -> Lowering:
    def emit(site: Site) -> Value:
        if site.node.type.device == "cuda":  # There eager multiplies by a float32 sixth, even in float64.
            return _evaluate(site, lambda x: sixfold(x) * FLOAT32_SIXTH, site.node.dtype)
        return _evaluate(site, lambda x: sixfold(x) / 6, site.node.dtype)

    return Lowering("pointwise", emit, cost=cost)


def _true_divide(site: Site) -> Value:
    divisor, dtype = site.node.args["other"], site.node.dtype
    if site.node.type.device == "cuda" and isinstance(divisor, Number):
        # Eager on a GPU multiplies by the reciprocal, and a later `floor` can tell the difference.
        wide = torch.tensor(float(divisor), dtype=torch.promote_types(dtype, torch.float32), device="cpu")
        return site.operand(site.node.source, dtype) * wide.reciprocal().item()
    return _evaluate(site, lambda a, b: a / b, dtype)


def _threshold(site: Site) -> Value:
    is_rounded = site.node.type.device == "cuda"  # There eager rounds the threshold to the tensor's type.
    return _evaluate(site, lambda x, limit, value: where(x <= limit, value, x), site.node.dtype, compares=is_rounded)


def _add(a: Value, b: Value, alpha: Value) -> Value:
    return a + _scaled(b, alpha)


def _scaled(value: Value, factor: Value) -> Value:
    return value if factor.number == 1 else value * factor


def _elu(x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    return _scaled(where(x > 0, x, _scaled(fn.expm1(_scaled(x, input_scale)), alpha)), scale)


def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return where(x * beta > threshold, x, fn.log1p(fn.exp(x * beta)) / beta)


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    return where(fn.absolute(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _normalize(site: Site) -> Value:
    """Statistics and parameters keep their own precision, which may be higher than the input's."""
    args, wide = site.node.args, torch.promote_types(site.node.dtype, torch.float32)
    x, mean, variance, weight, bias = (
        None if args[name] is None else site.operand(args[name]).to(wide)
        for name in ("input", "mean", "variance", "weight", "bias")
    )
    assert x and mean and variance
    scale = fn.rsqrt(variance + args["eps"])
    result = (x - mean) * (scale * weight if weight else scale)
    return result + bias if bias else result


def _full(site: Site) -> Value:
    return constant(_rounded(site.node.args["fill_value"], site.node.dtype), site.node.dtype)


def _arange(site: Site) -> Value:
    node = site.node
    wide = torch.float64 if node.dtype.is_floating_point else torch.int64
    steps = site.position[0].value().to(wide) * node.args["step"] + node.args["start"]
    return steps.to(node.dtype).widened()


def _triangle(keep: Callable[[Value, int], Value]) -> Lowering:
    def emit(site: Site) -> Value:
        diagonal = (site.position[-1] - site.position[-2]).value()
        return where(keep(diagonal, site.node.args["diagonal"]), site.operand(site.node.source), 0)

    return Lowering("pointwise", emit)


def _overloads(name: str, lowering: Lowering, overloads: str = "Tensor Scalar") -> dict[str, Lowering]:
    return {f"aten.{name}.{overload}": lowering for overload in overloads.split()}


_LIBRARY = (
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh atan2 hypot "
    "erf erfc erfinv exp2 expm1 log log2 log10 log1p"
)

POINTWISE: dict[str, Lowering] = {
    **_overloads("add", arithmetic(_add)),
    **_overloads("sub", arithmetic(lambda a, b, alpha: a - _scaled(b, alpha))),
    **_overloads("rsub", arithmetic(lambda a, b, alpha: b - _scaled(a, alpha))),
    **_overloads("mul", arithmetic(lambda a, b: a * b)),
    **_overloads("div", Lowering("pointwise", _true_divide, cost=2)),
    **_overloads("div", arithmetic(fn.divide, _CALL, step=True), "Tensor_mode Scalar_mode"),
    **_overloads("floor_divide", arithmetic(functools.partial(fn.divide, mode="floor"), _CALL, step=True), "default"),
    **_overloads("remainder", arithmetic(fn.remainder, _CALL, step=True), "Tensor Scalar Scalar_Tensor"),
    **_overloads("fmod", arithmetic(fn.fmod, _CALL, step=True)),
    **_overloads("eq", comparison(Value.equals)),
    **_overloads("ne", comparison(Value.differs)),
    **_overloads("lt", comparison(lambda a, b: a < b)),
    **_overloads("le", comparison(lambda a, b: a <= b)),
    **_overloads("gt", comparison(lambda a, b: a > b)),
    **_overloads("ge", comparison(lambda a, b: a >= b)),
    **_overloads("bitwise_and", arithmetic(lambda a, b: a & b, bitwise=True)),
    **_overloads("bitwise_or", arithmetic(lambda a, b: a | b, bitwise=True)),
    **_overloads("bitwise_xor", arithmetic(lambda a, b: a ^ b, bitwise=True)),
    **_overloads("__lshift__", arithmetic(fn.shift_left, 2)),
    **_overloads("__rshift__", arithmetic(fn.shift_right, 2)),
    **_overloads("bitwise_left_shift", arithmetic(fn.shift_left, 2), "Tensor Tensor_Scalar"),
    **_overloads("bitwise_right_shift", arithmetic(fn.shift_right, 2), "Tensor Tensor_Scalar"),
    **_overloads("clamp", arithmetic(fn.clamp), "default Tensor"),
    **_overloads("clamp_min", arithmetic(fn.maximum), "default Tensor"),
    **_overloads("clamp_max", arithmetic(fn.minimum), "default Tensor"),
    **_overloads("masked_fill", arithmetic(lambda x, mask, value: where(mask, value, x), bitwise=True)),
    **_overloads("lerp", arithmetic(_lerp, 4)),
    **_overloads("pow", arithmetic(fn.tensor_power, _CALL), "Tensor_Tensor Scalar"),
    **{f"aten.{name}.default": arithmetic(fn.library(name), _CALL) for name in _LIBRARY.split()},
    **{f"aten.{name}.default": arithmetic(fn.rounding(name), step=True) for name in ("floor", "ceil", "trunc")},
    "aten.round.default": arithmetic(fn.rounding("rint"), step=True),
    "aten.pow.Tensor_Scalar": arithmetic(fn.power),
    "aten.neg.default": arithmetic(lambda x: -x),
    "aten.abs.default": arithmetic(fn.absolute),
    "aten.sign.default": arithmetic(fn.sign, step=True),
    "aten.reciprocal.default": arithmetic(lambda x: 1 / x, 2),
    "aten.sqrt.default": arithmetic(fn.sqrt, 2),
    "aten.rsqrt.default": arithmetic(fn.rsqrt, 2),
    "aten.exp.default": arithmetic(fn.exp, 4),
    "aten.maximum.default": arithmetic(fn.maximum),
    "aten.minimum.default": arithmetic(fn.minimum),
    "aten.fmax.default": arithmetic(lambda a, b: where((a > b) | fn.is_nan(b), a, b), 2),
    "aten.fmin.default": arithmetic(lambda a, b: where((a < b) | fn.is_nan(b), a, b), 2),
    "aten.addcmul.default": arithmetic(lambda x, a, b, value: x + _scaled(a * b, value), 2),
    "aten.addcdiv.default": arithmetic(lambda x, a, b, value: x + _scaled(a / b, value), 3),
    "aten.where.self": arithmetic(where, bitwise=True),
    "aten.bitwise_not.default": arithmetic(lambda x: ~x, bitwise=True),
    "aten.logical_not.default": logical(lambda x: ~x),
    "aten.logical_and.default": logical(lambda a, b: a & b),
    "aten.logical_or.default": logical(lambda a, b: a | b),
    "aten.logical_xor.default": logical(lambda a, b: a ^ b),
    "aten.isnan.default": comparison(fn.is_nan),
    "aten.isinf.default": comparison(
        lambda x: fn.absolute(x).equals(math.inf) if x.dtype.is_floating_point else x.differs(x)
    ),
    "aten.relu.default": arithmetic(lambda x: fn.maximum(x, 0)),
    "aten.hardtanh.default": arithmetic(fn.clamp),
    "aten.leaky_relu.default": arithmetic(lambda x, slope: where(x > 0, x, x * slope), 2),
    "aten._prelu_kernel.default": arithmetic(lambda x, slope: where(x > 0, x, x * slope), 2),
    "aten.threshold.default": Lowering("pointwise", _threshold, is_step=lambda node: True),
    "aten.sigmoid.default": arithmetic(fn.sigmoid, 6),
    "aten.silu.default": arithmetic(fn.silu, 6),
    "aten.gelu.default": arithmetic(fn.gelu, 2 * _CALL),
    "aten.gelu_backward.default": arithmetic(lambda gradient, x, form: gradient * fn.gelu_slope(x, form), 3 * _CALL),
    "aten.mish.default": arithmetic(lambda x: x * fn.tanh(fn.log1p(fn.exp(x))), 3 * _CALL),
    "aten.elu.default": arithmetic(_elu, _CALL),
    "aten.softplus.default": arithmetic(_softplus, 2 * _CALL),
    "aten.hardsigmoid.default": _hard_gate(lambda x: fn.clamp(x + 3, 0, 6), 3),
    "aten.hardswish.default": _hard_gate(lambda x: x * fn.clamp(x + 3, 0, 6), 4),
    "aten.tril.default": _triangle(lambda diagonal, limit: diagonal <= limit),
    "aten.triu.default": _triangle(lambda diagonal, limit: diagonal >= limit),
    "aten.full.default": Lowering("pointwise", _full, cost=0),
    "aten.arange.start_step": Lowering("pointwise", _arange),
    "nbtune.cast": Lowering(
        "pointwise",
        lambda site: site.operand(site.node.source, site.node.dtype),
        is_step=lambda node: not node.dtype.is_floating_point or node.dtype.itemsize == 1,
        cost=0,
    ),
    "nbtune.normalize": Lowering("pointwise", _normalize, cost=4),
}
