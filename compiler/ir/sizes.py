"""Sizes that vary between calls, and the Python numbers and guards that are computed from them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from compiler.ir.graph import TensorType

SYMBOL = "symbol"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "floordiv truediv mod pow abs eq ne lt le gt ge not_".split()},  # noqa: SIM905
    **{name: getattr(math, name) for name in "floor ceil trunc sqrt exp log log2 sin cos tan tanh".split()},  # noqa: SIM905
    **{function.__name__: function for function in (min, max, round, float)},
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: math.prod(factors),
    "and": lambda *terms: all(terms),
    "or": lambda *terms: any(terms),
    "where": lambda condition, one, other: one if condition else other,
}


@dataclass(frozen=True)
class Size:
    """An expression over numbered symbols. It stands where a static graph has a number: in types, and in arguments."""

    op: str
    args: tuple[Any, ...]

    @cached_property
    def symbols(self) -> frozenset[int]:
        return frozenset(self.args) if self.op == SYMBOL else symbols_in(self.args)

    @cached_property
    def _hash(self) -> int:
        return hash((self.op, self.args))

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"s{self.args[0]}" if self.op == SYMBOL else f"{self.op}({', '.join(map(repr, self.args))})"

    def __add__(self, other: Extent) -> Size:
        return self if other == 0 else Size("add", (self, other))

    def __mul__(self, other: Extent | float) -> Size:
        if type(other) is not int:
            return Size("mul", (self, other))
        rest, factor = self._split()
        return rest if factor * other == 1 else Size("mul", (rest, factor * other))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Extent) -> Size:
        return self + other * -1

    def __rsub__(self, other: int) -> Size:
        return self * -1 + other

    def __floordiv__(self, other: Extent) -> Size:
        rest, factor = self._split()
        return (
            rest * (factor // other) if type(other) is int and not factor % other else Size("floordiv", (self, other))
        )

    def _split(self) -> tuple[Size, int]:
        """As a size times a whole number, so that reshapes which undo each other give back the same expression."""
        if self.op == "mul" and sorted(type(each) is int for each in self.args) == [False, True]:
            rest, factor = sorted(self.args, key=lambda each: type(each) is int)
            if type(rest) is Size:
                return rest, factor
        return self, 1


Extent = int | Size


def symbol(number: int) -> Size:
    return Size(SYMBOL, (number,))


def apply(op: str, *args: Any) -> Any:
    return Size(op, args) if any(type(each) is Size for each in args) else FUNCTIONS[op](*args)


def symbols_in(value: Any) -> frozenset[int]:
    """Those of a size, a tensor's shape, or a list of such things."""
    if isinstance(value, list | tuple):
        return frozenset().union(*map(symbols_in, value))
    if isinstance(value, TensorType):
        return symbols_in(value.shape)
    return value.symbols if type(value) is Size else frozenset()


class Point:
    """A value for each symbol. Calling it replaces the sizes in a number, a tensor's type, or a list of those."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = tuple(values)
        self._known: dict[Size, Any] = {}

    def __call__(self, value: Any) -> Any:
        if (kind := type(value)) is Size:
            if value.op == SYMBOL:
                return self.values[value.args[0]]
            if (found := self._known.get(value)) is None:
                found = self._known[value] = FUNCTIONS[value.op](*map(self, value.args))
            return found
        if kind is list or kind is tuple:
            return kind(map(self, value))
        return replace(value, shape=self(value.shape), strides=self(value.strides)) if kind is TensorType else value

    def satisfies(self, conditions: Sequence[Any]) -> bool:
        try:
            return all(map(self, conditions))
        except (ArithmeticError, ValueError):
            return False


def evaluator(value: Any) -> Callable[[Sequence[Any]], Any]:
    """What a `Point` makes of a size or of nested lists of them, as a function of its values. Calls wait for these.

    Lists come out as tuples. The source holds no text but our own names.
    """
    scope, lines, names = dict[str, Any](), list[str](), dict[Size, str]()

    def written(part: Any) -> str:
        if isinstance(part, list | tuple):
            return f"({''.join(f'{written(each)}, ' for each in part)})"
        if type(part) is not Size:
            scope[name := f"c{len(scope)}"] = part
            return name
        if part.op == SYMBOL:
            return f"values[{part.args[0]:d}]"
        if part not in names:
            operands, names[part] = list(map(written, part.args)), f"t{len(names)}"
            lines.append(f"{names[part]} = {written(FUNCTIONS[part.op])}({', '.join(operands)})")
        return names[part]

    result = written(value)
    exec("\n    ".join(["def evaluate(values):", *lines, f"return {result}"]), scope)
    return scope["evaluate"]  # type: ignore[no-any-return]


def checker(conditions: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """The same for `Point.satisfies`."""
    evaluate = evaluator(conditions)

    def satisfies(values: Sequence[Any]) -> bool:
        try:
            return all(evaluate(values))
        except (ArithmeticError, ValueError):
            return False

    return satisfies
