"""Expressions over Triton blocks. Building one emits nothing: the emitter prints what is stored."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch

from compiler.ir.graph import post_order

TRITON_TYPES = {
    torch.bool: "int1",
    torch.uint8: "uint8",
    torch.int8: "int8",
    torch.int16: "int16",
    torch.int32: "int32",
    torch.int64: "int64",
    torch.float8_e4m3fn: "float8e4nv",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}
HALVES = (torch.float16, torch.bfloat16)
FLOAT8 = torch.float8_e4m3fn
_FLOAT8_OVERFLOW = 464.0
_FLOAT8_SATURATES = not math.isnan(torch.tensor(1e3, device="cpu").to(FLOAT8).float())  # Older releases give NaN.
_FLOAT32 = torch.finfo(torch.float32)
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # From here on, a number rounds to infinity.

Number = bool | int | float


@dataclass(frozen=True)
class Axis:
    """A variable of the kernel that counts from 0 to `size`: a block of positions or a scalar."""

    name: str
    size: int
    is_block: bool = True
    is_ragged: bool = False
    """Whether the last block runs past `size`, so that memory accesses need a mask."""


@dataclass(eq=False, repr=False)
class Value:
    template: str
    """Triton source with `{0}`, `{1}`... for the arguments."""
    args: tuple[Value, ...]
    dtype: torch.dtype
    axes: frozenset[Axis] = field(default_factory=frozenset)
    """The axes that it varies along."""
    is_half: bool = False
    """Whether this float32 stands for a 16-bit float, so that fast approximate math is accurate enough."""
    role: str = "value"
    """`value`, `index`, `load`, `cast`, `statement`, or a reduction: `sum`, `max`, `argmax` and so on."""
    number: Number | None = None
    """Set for a bare literal."""

    def __add__(self, other: Operand) -> Value:
        return apply("{0} + {1}", self, other)

    def __radd__(self, other: Number) -> Value:
        return apply("{1} + {0}", self, other)

    def __sub__(self, other: Operand) -> Value:
        return apply("{0} - {1}", self, other)

    def __rsub__(self, other: Number) -> Value:
        return apply("{1} - {0}", self, other)

    def __mul__(self, other: Operand) -> Value:
        return self if isinstance(other, int | float) and other == 1 else apply("{0} * {1}", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Value:
        # Triton's own float32 division is two units in the last place off.
        rounded = self.dtype == torch.float32 and not self.is_half
        return apply("tl.div_rn({0}, {1})" if rounded else "{0} / {1}", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self * -1.0 if self.dtype.is_floating_point else 0 - self  # Triton's minus loses a zero's sign.

    def __and__(self, other: Operand) -> Value:
        return apply("{0} & {1}", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("{0} | {1}", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("{0} ^ {1}", self, other)

    def __invert__(self) -> Value:
        return self.equals(False) if self.dtype == torch.bool else self ^ -1

    def __lt__(self, other: Operand) -> Value:
        return apply("{0} < {1}", self, other, dtype=torch.bool)

    def __le__(self, other: Operand) -> Value:
        return apply("{0} <= {1}", self, other, dtype=torch.bool)

    def __gt__(self, other: Operand) -> Value:
        return apply("{0} > {1}", self, other, dtype=torch.bool)

    def __ge__(self, other: Operand) -> Value:
        return apply("{0} >= {1}", self, other, dtype=torch.bool)

    def equals(self, other: Operand) -> Value:
        return apply("{0} == {1}", self, other, dtype=torch.bool)

    def differs(self, other: Operand) -> Value:
        return apply("{0} != {1}", self, other, dtype=torch.bool)

    def like(self, operand: Operand) -> Value:
        """A Python number as a constant of this value's type."""
        if isinstance(operand, Value):
            return operand
        return replace(constant(operand, self.dtype), is_half=self.is_half)

    def to(self, dtype: torch.dtype) -> Value:
        """Convert, in Triton's own types: a 16-bit result is really 16 bits wide."""
        if dtype == self.dtype:
            return self
        if self.role == "cast" and self.args[0].dtype == dtype and dtype in HALVES and self.dtype == torch.float32:
            return self.args[0]
        if FLOAT8 in (self.dtype, dtype) and torch.float32 not in (self.dtype, dtype):
            return self.to(torch.float32).to(dtype)
        if dtype == FLOAT8 and not _FLOAT8_SATURATES:
            self = where((self > _FLOAT8_OVERFLOW) | (self < -_FLOAT8_OVERFLOW), math.nan, self)
        if dtype == torch.bool:
            return self.widened().differs(0)
        if self.dtype != torch.float32 and dtype != torch.float32 and (dtype in HALVES or self.dtype in HALVES):
            return self.to(torch.float32).to(dtype)  # As torch does, and the only route that every backend has.
        if dtype.itemsize < 4 and not dtype.is_floating_point and self.dtype.is_floating_point:
            return self.to(torch.int64).to(dtype)  # Wrap as torch does; a direct conversion saturates.
        return Value(f"{{0}}.to(tl.{TRITON_TYPES[dtype]})", (typed(self),), dtype, self.axes, role="cast")

    def widened(self) -> Value:
        """Upcasts a narrow float to float32, in which it is computed."""
        if self.dtype == FLOAT8:
            return self.to(torch.float32)
        return replace(self.to(torch.float32), is_half=True) if self.dtype in HALVES else self


Operand = Value | Number


def apply(template: str, first: Value, *rest: Operand, dtype: torch.dtype | None = None) -> Value:
    """A new expression. Python numbers take the type of the first argument."""
    args = (first, *(first.like(operand) for operand in rest))
    if all(arg.number is not None for arg in args):
        # Two literals would be combined by Python's rules instead of the type's.
        args = tuple(map(typed, args))
    dtype = dtype or first.dtype
    is_half = dtype == torch.float32 and any(arg.is_half for arg in args)
    return Value(template, args, dtype, frozenset().union(*(arg.axes for arg in args)), is_half)


def constant(number: Number, dtype: torch.dtype) -> Value:
    """A number converted as torch would convert it."""
    if dtype in HALVES:
        return replace(constant(number, torch.float32), is_half=True)
    if dtype == torch.bool:
        return _typed_constant(bool(number), dtype)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        number = (int(number) - limits.min) % (limits.max - limits.min + 1) + limits.min
    elif dtype == torch.float32 and abs(number) > _FLOAT32.max:
        number = math.copysign(_FLOAT32.max if abs(number) < _FLOAT32_OVERFLOW else math.inf, number)
    else:
        number = float(number)
    if repr(number) == "-0.0":  # Triton drops the sign of a zero that is written out.
        return Value(
            f"tl.full((), -2**31, tl.int32).to(tl.float32, bitcast=True).to(tl.{TRITON_TYPES[dtype]})", (), dtype
        )
    # A bare literal is a float32 or an int32 to Triton, where it fits one.
    if dtype == torch.int32 or (dtype == torch.float32 and (number == 0 or _FLOAT32.tiny < abs(number) < 1e38)):
        return Value(repr(number), (), dtype, number=number)
    return _typed_constant(number, dtype)


def _typed_constant(number: Number, dtype: torch.dtype) -> Value:
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return Value(f"tl.full((), {text}, tl.{TRITON_TYPES[dtype]})", (), dtype)


def typed(value: Value) -> Value:
    """The value as a Triton tensor, even if it is a bare literal."""
    return value if value.number is None else replace(_typed_constant(value.number, value.dtype), is_half=value.is_half)


def variable(name: str, dtype: torch.dtype, axes: Iterable[Axis], is_half: bool = False) -> Value:
    """A name that the kernel's own code defines."""
    return Value(name, (), dtype, frozenset(axes), is_half)


def counter(axis: Axis) -> Value:
    return variable(axis.name, torch.int32, [axis])


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    model = chosen if isinstance(chosen, Value) else otherwise
    if not isinstance(model, Value):
        raise TypeError("one branch must have a type")
    return apply("tl.where({2}, {0}, {1})", model.like(chosen), otherwise, condition)


def all_of(conditions: Iterable[Value]) -> Value | None:
    combined = None
    for condition in conditions:
        combined = condition if combined is None else combined & condition
    return combined


def walk(roots: Iterable[Value]) -> Iterator[Value]:
    """Every value that the roots depend on, each after its arguments."""
    seen: set[Value] = set()
    for root in roots:
        for value in post_order(root, lambda each: each.args, seen):
            seen.add(value)
            yield value
