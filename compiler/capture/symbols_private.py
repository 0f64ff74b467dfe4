"""Torch's symbolic numbers, which are SymPy expressions, as our `Size`s."""

from __future__ import annotations

from typing import Any

import torch

from compiler.ir import sizes
from compiler.support.errors import UnsupportedGraphError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_NAMES = {
    "add": "Add",
    "mul": "Mul Identity",
    "pow": "Pow PowByNatural FloatPow",
    "floordiv": "FloorDiv CleanDiv",
    "truediv": "IntTrueDiv FloatTrueDiv",
    "mod": "Mod PythonMod",
    "floor": "floor FloorToInt",
    "ceil": "ceiling CeilToInt",
    "trunc": "TruncToInt",
    "round": "RoundToInt RoundDecimal",
    "float": "ToFloat",
    "eq": "Equality",
    "ne": "Unequality",
    "lt": "StrictLessThan",
    "le": "LessThan",
    "gt": "StrictGreaterThan",
    "ge": "GreaterThan",
    "not_": "Not",
}
_OPS = {name: op for op, names in _NAMES.items() for name in names.split()}


def expression_of(number: Any) -> Any:
    """What a symbolic number is known to be by now."""
    return number.node.expr


def hint_of(number: Any) -> Any:
    """Its value in the call that was traced."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


class Translator:
    """Numbers the symbols as it is told of them."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}
        self.count = 0

    def adopt(self, number: Any) -> bool:
        """Whether it is a symbol that was not known."""
        if not isinstance(number, SYMBOLIC) or not (found := expression_of(number)).is_Symbol or found in self._known:
            return False
        self._known[found], self.count = sizes.symbol(self.count), self.count + 1
        return True

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self, value))
        return self.translate(expression_of(value)) if isinstance(value, SYMBOLIC) else value

    def translate(self, expression: Any) -> Any:
        if expression not in self._known:
            self._known[expression] = self._translated(expression)
        return self._known[expression]

    def _translated(self, expression: Any) -> Any:
        name = type(expression).__name__
        if expression.is_Symbol:
            raise UnsupportedGraphError("it computes with a number whose value depends on the data")
        if expression.is_Number or name in ("BooleanTrue", "BooleanFalse"):
            return int(expression) if expression.is_Integer else (float if expression.is_Number else bool)(expression)
        if name == "Piecewise":
            (value, condition), *rest = expression.args
            return sizes.apply("where", *map(self.translate, (condition, value, expression.func(*rest))))
        op = _OPS.get(name, name.removeprefix("OpaqueUnaryFn_").lower())
        if op not in sizes.FUNCTIONS:
            raise UnsupportedGraphError(f"it computes the {name} of a size")
        return sizes.apply(op, *map(self.translate, expression.args))


def guarded_conditions(fake: Any, translate: Translator) -> list[Any]:
    """All those of the trace that made this fake tensor. `translate` knows the symbols that are left in its shapes."""
    env = fake.fake_mode.shape_env
    found = [guard.expr for guard in env.guards]
    found += [check.expr for group in env.deferred_runtime_asserts.values() for check in group]
    for symbol, bounds in env.var_to_range.items():  # A guard that follows from these was never recorded.
        found += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
        found += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    return [translate.translate(env.replace(each)) for each in found]
