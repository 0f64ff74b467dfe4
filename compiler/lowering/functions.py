"""Mathematical functions of values, with torch's meaning where Triton's differs."""

import math
from collections.abc import Callable

import torch

from compiler.lowering.value import Operand, Value, apply, where


def library(name: str) -> Callable[..., Value]:
    """A function of the GPU's math library, which is what eager calls."""

    def call(first: Value, *rest: Operand) -> Value:
        slots = ", ".join(f"{{{slot}}}" for slot in range(1 + len(rest)))
        return apply(f"libdevice.{name}({slots})", first, *rest)

    return call


def _fast_if_half(name: str) -> Callable[[Value], Value]:
    return lambda x: apply(f"tl.{name}({{0}})", x) if x.is_half else library(name)(x)


exp, rsqrt = _fast_if_half("exp"), _fast_if_half("rsqrt")
log, log1p, expm1, tanh, erf = (library(name) for name in ("log", "log1p", "expm1", "tanh", "erf"))


def sqrt(x: Value) -> Value:
    return apply("tl.sqrt_rn({0})" if x.dtype == torch.float32 else "tl.sqrt({0})", x)


def absolute(x: Value) -> Value:
    return apply("tl.abs({0})", x)


def is_nan(x: Value) -> Value:
    return x.differs(x)


def _extreme(name: str) -> Callable[[Value, Operand], Value]:
    def pick(a: Value, b: Operand) -> Value:
        if a.dtype == torch.float64:  # No GPU instruction keeps a float64 NaN.
            return where((a > b if name == "maximum" else a < b) | is_nan(a), a, b)
        keep_nan = ", tl.PropagateNan.ALL" if a.dtype.is_floating_point else ""
        return apply(f"tl.{name}({{0}}, {{1}}{keep_nan})", a, b)

    return pick


maximum, minimum = _extreme("maximum"), _extreme("minimum")


def clamp(x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def rounding(name: str) -> Callable[[Value], Value]:
    return lambda x: library(name)(x) if x.dtype.is_floating_point else x


floor, trunc = rounding("floor"), rounding("trunc")


def _one_plus_exp(x: Value, factor: float) -> Value:
    return 1 + (apply("fast_exp2({0})", x * (factor * math.log2(math.e))) if x.is_half else exp(x * factor))


def sigmoid(x: Value) -> Value:
    return 1 / _one_plus_exp(x, -1)


def silu(x: Value) -> Value:
    return x / _one_plus_exp(x, -1)


# A minimax fit of log2 of the normal distribution's tail. It is off by under 2e-7, as float32's own erf is,
# in half the instructions, and it falls without bound.
_NORMAL_TAIL = (
    -1.5e-6,
    3.96630352e-5,
    -7.53132999e-4,
    7.9484758e-3,
    -0.0531515888,
    -0.458982655,
    -1.15113311,
    -0.99999946,
)
_ROUGH_TAILS = {"none": (-0.02048, -0.50861, -1.12908, -1.0), "tanh": (-0.05247, -0.41777, -1.18337, -1.0)}

_CUBIC, _STEEPNESS = 0.044715, 2 * math.sqrt(2 / math.pi)


def gelu(x: Value, approximate: str) -> Value:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and cancels nothing.
        return x / _one_plus_exp(x * (x * x * _CUBIC + 1), -_STEEPNESS)
    return x * _normal_cdf(x)


def rough_gelu(x: Value, approximate: str) -> Value:
    """Off by under 7e-4, in half the instructions. Rounding to float8 loses far more."""
    return maximum(x, 0) - absolute(x) * _tail(x, _ROUGH_TAILS[approximate])


def gelu_slope(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        gate = sigmoid(x * (x * x * _CUBIC + 1) * _STEEPNESS)
        return gate + x * (gate * (1 - gate)) * (x * x * (3 * _CUBIC * _STEEPNESS) + _STEEPNESS)
    return _normal_cdf(x) + x * exp(x * x * -0.5) * (2 * math.pi) ** -0.5


def _normal_cdf(x: Value) -> Value:
    if not x.is_half:
        return 0.5 * (1 + erf(x * math.sqrt(0.5)))
    tail = _tail(x, _NORMAL_TAIL)
    return where(x > 0, 1 - tail, tail)


def _tail(x: Value, coefficients: tuple[float, ...]) -> Value:
    distance, exponent = absolute(x), x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        exponent = exponent * distance + coefficient
    return apply("fast_exp2({0})", exponent)


def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def fmod(a: Value, b: Value) -> Value:
    return library("fmod")(a, b) if a.dtype.is_floating_point else apply("{0} % {1}", a, b)


def _signs_differ(rest: Value, divisor: Value) -> Value:
    return rest.differs(0) & ((rest < 0) ^ (divisor < 0))


def remainder(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def divide(a: Value, b: Value, mode: str | None) -> Value:
    if mode is None:
        return a / b
    if not a.dtype.is_floating_point:
        toward_zero = apply("{0} // {1}", a, b)
        return toward_zero if mode == "trunc" else toward_zero - _signs_differ(fmod(a, b), b).to(a.dtype)
    if mode == "trunc":
        return trunc(a / b)
    # Python's floor division: rounding `a / b` first could land on the next whole number.
    rest = fmod(a, b)
    whole = (a - rest) / b - _signs_differ(rest, b).to(a.dtype)
    return where(b.equals(0), a / b, floor(whole) + (whole - floor(whole) > 0.5).to(a.dtype))


def power(base: Value, exponent: float) -> Value:
    if exponent in (0.5, -0.5):
        return sqrt(base) if exponent > 0 else rsqrt(base)
    if base.dtype.is_floating_point and exponent not in (-2, -1, 1, 2, 3):
        return library("pow")(base, exponent)
    if exponent < 0:
        return 1 / power(base, -exponent)
    if exponent < 2:
        return base if exponent else base.like(1)
    root = power(base, int(exponent) // 2)
    return root * root * base if exponent % 2 else root * root


def tensor_power(base: Value, exponent: Value) -> Value:
    if base.dtype.is_floating_point:
        return library("pow")(base, exponent)
    result, square = base.like(1), base
    for bit in range(torch.iinfo(base.dtype).max.bit_length()):
        result = where((exponent & 1 << bit).differs(0), result * square, result)
        square = square * square
    return where((exponent < 0) & absolute(base).differs(1), 0, result)


def shift_left(x: Value, count: Value) -> Value:
    inside = (count >= 0) & (count < 8 * x.dtype.itemsize)
    return where(inside, apply("{0} << {1}", x, where(inside, count, 0)), 0)


def shift_right(x: Value, count: Value) -> Value:
    inside = (count >= 0) & (count < 8 * x.dtype.itemsize)
    return where(inside, apply("{0} >> {1}", x, where(inside, count, 0)), -(x < 0).to(x.dtype))
