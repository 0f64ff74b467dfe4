"""Sizes that vary, as JSON: a table of expressions, and `{"size": row}` wherever one stands for a number."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from compiler.ir.sizes import FUNCTIONS, SYMBOL, Size
from compiler.saved.errors import quoted, require

_MOST_ROWS, _MOST_DEPTH, _MOST_TERMS = 1 << 14, 64, 1 << 12
_MOST_BITS, _FLOAT_BITS, _MOST_DIGITS = 1 << 14, 1024, 32
_INFIX = dict(
    zip(
        "add mul floordiv truediv mod pow eq ne lt le gt ge and or".split(),  # noqa: SIM905
        "+ * // / % ** == != < <= > >= and or".split(),  # noqa: SIM905
        strict=True,
    )
)
_LOOSE = ("eq", "ne", "lt", "le", "gt", "ge", "and", "or")


class Table:
    """Each row is `[function, *arguments]`, and refers only to earlier rows."""

    def __init__(self) -> None:
        self.rows: list[list[Any]] = []
        self._numbers: dict[str, int] = {}

    def encode(self, data: Any) -> Any:
        """JSON, from what would be JSON but for its `Size`s."""
        if type(data) is Size:
            row = [data.op, *map(self.encode, data.args)]
            if (key := repr(row)) not in self._numbers:  # As text, since 2 equals 2.0.
                self._numbers[key] = len(self.rows)
                self.rows.append(row)
            return {"size": self._numbers[key]}
        if isinstance(data, dict):
            return {key: self.encode(item) for key, item in data.items()}
        return list(map(self.encode, data)) if isinstance(data, list | tuple) else data


class _Cost(NamedTuple):
    depth: int
    terms: int
    """If it were written out, with nothing shared."""
    bits: int
    """No value of it takes more."""


def read_table(rows: Any, symbols: int) -> list[Size]:
    """Refuses what could take long to evaluate, whatever values the symbols have."""
    require(type(rows) is list and len(rows) <= _MOST_ROWS, "it has too many sizes")
    sizes: list[Size] = []
    costs: list[_Cost] = []
    for op, *stored in rows:
        if op == SYMBOL:
            require(len(stored) == 1 and type(stored[0]) is int and 0 <= stored[0] < symbols, "a size has no source")
            args, cost = stored, _Cost(1, 1, 64)
        else:
            require(op in FUNCTIONS, f"a size is computed with {quoted(op)}, which a saved model may not use")
            args = decode(stored, sizes.__getitem__)
            cost = _cost(op, args, [costs[each["size"]] if type(each) is dict else _literal(each) for each in stored])
        is_small = cost.depth <= _MOST_DEPTH and cost.terms <= _MOST_TERMS and cost.bits <= _MOST_BITS
        require(is_small, "a size takes too much to compute")
        sizes.append(Size(op, tuple(args)))
        costs.append(cost)
    return sizes


def decode(data: Any, value_of: Callable[[int], Any]) -> Any:
    """With `value_of(row)` in the place of each reference."""
    if type(data) is dict:
        if "size" not in data:
            return {key: decode(item, value_of) for key, item in data.items()}
        require(len(data) == 1 and type(data["size"]) is int and data["size"] >= 0, "a size is malformed")
        return value_of(data["size"])
    return [decode(item, value_of) for item in data] if type(data) is list else data


def written(size: Any, names: Sequence[str]) -> str:
    """As Python, with a name for each symbol."""
    if type(size) is not Size:
        return repr(size)
    if size.op == SYMBOL:
        return names[size.args[0]]
    if size.op not in _INFIX:
        return f"{size.op.rstrip('_')}({', '.join(written(each, names) for each in size.args)})"

    def operand(part: Any) -> str:
        is_bare = type(part) is not Size or part.op not in _INFIX or (size.op in _LOOSE and part.op not in _LOOSE)
        return written(part, names) if is_bare else f"({written(part, names)})"

    return f" {_INFIX[size.op]} ".join(map(operand, size.args))


def _literal(number: Any) -> _Cost:
    is_number = type(number) in (bool, int) or (type(number) is float and math.isfinite(number))
    require(is_number, "a size is computed from what is not a finite number")
    return _Cost(0, 1, _FLOAT_BITS if type(number) is float else number.bit_length())


def _cost(op: str, args: Sequence[Any], parts: Sequence[_Cost]) -> _Cost:
    bits = sum(each.bits for each in parts) if op == "mul" else max(each.bits for each in parts) + len(parts)
    if op == "pow":
        base, exponent = args
        if _is_float(base) or _is_float(exponent):  # It overflows, where a whole number would only grow.
            bits = _FLOAT_BITS
        else:
            require(type(exponent) is int, "it raises a whole number to the power of a size")
            bits = parts[0].bits * abs(exponent) + 1
    elif op == "round" and len(args) > 1:
        require(type(args[1]) is int and abs(args[1]) <= _MOST_DIGITS, "a size takes too much to compute")
    elif op == "exp":
        bits = _FLOAT_BITS
    return _Cost(1 + max(each.depth for each in parts), 1 + sum(each.terms for each in parts), bits)


def _is_float(number: Any) -> bool:
    return type(number) is float or (type(number) is Size and number.op in ("float", "truediv", "sqrt"))
