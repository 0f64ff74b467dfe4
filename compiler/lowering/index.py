"""Integer index expressions that simplify as they are built.

A chain of views becomes sums, quotients and remainders of the kernel's axes. Knowing each part's range
lets most of them cancel, which is what keeps loads through views wide and cheap.

What does not cancel is a DAG: `x // a` and `x % a` share `x`. Nothing here may walk it as a tree, whose size doubles
with each reshape.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from compiler.lowering.value import Axis, Value, apply, counter

_KEY_END = 256  # Characters kept at each end of a long key.


@dataclass(eq=False, repr=False)
class Atom:
    """An axis, a quotient or remainder of an index, or a value read from memory."""

    key: str
    """Its text, with the middle cut out if it is long. The terms of a sum are sorted by it."""
    identity: str
    """Equal only for equal atoms, and compared in constant time."""
    low: int
    high: int
    axis: Axis | None = None
    operator: str = ""
    numerator: Index | None = None
    divisor: int = 1
    built: Value | None = None
    """A quotient or remainder gets its value when that is first asked for."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def value(self) -> Value:
        # Inner atoms come first, by a loop: they can nest deeper than Python's stack.
        pending = [self]
        while self.built is None:
            atom = pending[-1]
            assert atom.numerator is not None
            if missing := next((inner for inner, _ in atom.numerator.terms if inner.built is None), None):
                pending.append(missing)
            else:
                pending.pop().built = _arithmetic(atom.operator, atom.numerator.value(), atom.divisor)
        return self.built


@dataclass(frozen=True)
class Index:
    """A weighted sum of atoms, plus an offset."""

    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @property
    def low(self) -> int:
        return self.offset + sum(factor * (atom.low if factor > 0 else atom.high) for atom, factor in self.terms)

    @property
    def high(self) -> int:
        return self.offset + sum(factor * (atom.high if factor > 0 else atom.low) for atom, factor in self.terms)

    def __str__(self) -> str:
        return "+".join([*(f"{factor}*{atom.key}" for atom, factor in self.terms), str(self.offset)])

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return _combine([*self.terms, *other.terms], self.offset + other.offset)

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return Index(tuple((atom, own * factor) for atom, own in self.terms if factor), self.offset * factor)

    def __floordiv__(self, divisor: int) -> Index:
        return _divide(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return _divide(self, divisor)[1]

    def strides(self, axes: Sequence[Axis]) -> tuple[int, ...] | None:
        """The step along each axis, if this is a plain weighted sum of them."""
        steps = {atom.axis: factor for atom, factor in self.terms}
        return tuple(steps.get(axis, 0) for axis in axes) if set(steps) <= set(axes) else None

    def value(self) -> Value:
        # Terms over the same axes are added first, so that only the last sum is as large as the tile.
        sums: dict[frozenset[Axis], Value] = {}
        for atom, factor in self.terms:
            term = atom.value() if factor == 1 else _arithmetic("*", atom.value(), factor)
            sums[term.axes] = _arithmetic("+", sums[term.axes], term) if term.axes in sums else term
        parts = sorted(sums.values(), key=lambda part: sum(axis.is_block for axis in part.axes))
        if not parts:
            return _literal(self.offset)
        total = _arithmetic("+" if self.offset > 0 else "-", parts[0], abs(self.offset)) if self.offset else parts[0]
        for part in parts[1:]:
            total = _arithmetic("+", total, part)
        return total


Position = tuple[Index, ...]
"""One index for each dimension of a tensor."""

ZERO = Index()
_serials = itertools.count()


def along(axis: Axis) -> Index:
    if axis.size <= 1:
        return ZERO
    return Index(((Atom(axis.name, repr(axis), 0, axis.size - 1, axis=axis, built=counter(axis)), 1),))


def from_value(value: Value, size: int) -> Index:
    """An index computed from data, which the caller has made sure lies in `range(size)`."""
    name = f"~{next(_serials):012}"
    return Index(((Atom(name, name, 0, size - 1, built=value), 1),))


def weighted_sum(position: Iterable[Index], strides: Iterable[int]) -> Index:
    parts = [index * stride for index, stride in zip(position, strides, strict=True)]
    return _combine([term for part in parts for term in part.terms], sum(part.offset for part in parts))


def flatten(position: Sequence[Index], shape: Sequence[int]) -> Index:
    return weighted_sum(position, (math.prod(shape[dim + 1 :]) for dim in range(len(shape))))


def unflatten(index: Index, shape: Sequence[int], order: Sequence[int] | None = None) -> Position:
    """Split an index over some of a shape's dimensions, listed outermost first. The others are zero."""
    position = [ZERO] * len(shape)
    dims = [dim for dim in (range(len(shape)) if order is None else order) if shape[dim] > 1]
    for dim in reversed(dims[1:]):
        index, position[dim] = _divide(index, shape[dim])
    if dims:
        position[dims[0]] = index
    return tuple(position)


def replaced(position: Position, dim: int, index: Index) -> Position:
    dim %= len(position)
    return (*position[:dim], index, *position[dim + 1 :])


def broadcast(position: Position, shape: Sequence[int]) -> Position:
    """Where a tensor of `shape` is read when it is broadcast to cover `position`."""
    tail = position[len(position) - len(shape) :]
    return tuple(ZERO if size == 1 else index for index, size in zip(tail, shape, strict=True))


def _combine(terms: Iterable[tuple[Atom, int]], offset: int) -> Index:
    factors: dict[Atom, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    for atom, factor in factors.items():
        if atom.operator == "%" and factor and (rejoined := _rejoin(atom, factors)):
            used, whole = rejoined[0], rejoined[1] * factor
            rest = [term for term in factors.items() if term[0] not in used]
            return _combine([*rest, *whole.terms], offset + whole.offset)
    return Index(tuple(sorted((term for term in factors.items() if term[1]), key=lambda term: term[0].key)), offset)


def _rejoin(remainder: Atom, factors: dict[Atom, int]) -> tuple[set[Atom], Index] | None:
    """`x % a + x // a * a` is `x`, and `x % a + x // a % b * a` is `x % (a * b)`."""
    assert remainder.numerator is not None
    whole, divisor = remainder.numerator, remainder.divisor
    quotient, weight = whole // divisor, factors[remainder] * divisor
    if quotient.terms and all(factors.get(atom) == factor * weight for atom, factor in quotient.terms):
        return {remainder, *(atom for atom, _ in quotient.terms)}, whole - quotient.offset * divisor
    for atom, factor in factors.items():
        if atom.operator == "%" and factor == weight and atom.numerator == quotient:
            joined = whole % (divisor * atom.divisor)
            if len(joined.terms) == 1:  # Fewer terms each time, so that this ends.
                return {remainder, atom}, joined
    return None


@lru_cache(maxsize=1 << 14)
def _divide(index: Index, divisor: int) -> tuple[Index, Index]:
    """The floored quotient and the remainder."""
    quotient, rest = _split_multiples(index, divisor)
    if rest.high < divisor:
        return quotient, rest
    for common in sorted({math.gcd(factor, divisor) for _, factor in rest.terms} - {1}, reverse=True):
        coarse, fine = _split_multiples(rest, common)
        if fine.high < common:
            carried, left = _divide(coarse, divisor // common)
            return quotient + carried, left * common + fine
    if len(rest.terms) == 1 and not rest.offset and rest.terms[0][1] == 1:
        atom = rest.terms[0][0]
        if atom.numerator is not None and atom.operator == "//":
            return quotient + atom.numerator // (atom.divisor * divisor), _division(rest, "%", divisor)
        if atom.numerator is not None and atom.divisor % divisor == 0:
            carried, left = _divide(atom.numerator, divisor)
            return quotient + carried % (atom.divisor // divisor), left
    return quotient + _division(rest, "//", divisor), _division(rest, "%", divisor)


def _split_multiples(index: Index, divisor: int) -> tuple[Index, Index]:
    """`a` and `b` with `index = a * divisor + b`. `b` is never negative: Triton divides as C does."""
    rest = Index(tuple(term for term in index.terms if term[1] % divisor), index.offset)
    carry = rest.low // divisor
    multiples = tuple((atom, factor // divisor) for atom, factor in index.terms if factor % divisor == 0)
    return Index(multiples, carry), rest - carry * divisor


def _division(index: Index, operator: str, divisor: int) -> Index:
    """A quotient or remainder that cannot be simplified."""
    low, high = (index.low // divisor, index.high // divisor) if operator == "//" else (0, divisor - 1)
    text = f"({index}){operator}{divisor}"
    key = text if len(text) <= 2 * _KEY_END else text[:_KEY_END] + text[-_KEY_END:]
    parts = [(atom.identity, factor) for atom, factor in index.terms], index.offset, operator, divisor
    identity = hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
    atom = Atom(key, identity, low, high, operator=operator, numerator=index, divisor=divisor)
    return Index(((atom, 1),))


def _literal(number: int) -> Value:
    return Value(str(number), (), torch.int32, number=number)


def _arithmetic(operator: str, left: Value, right: Value | int) -> Value:
    operand = _literal(right) if isinstance(right, int) else right
    return replace(apply(f"{{0}} {operator} {{1}}", left, operand), role="index")
