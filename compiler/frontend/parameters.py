"""Reads from a function's bytecode what it cannot tell about the way that its arguments are passed.

`inspect.signature` will not do: it looks past wrappers, which may treat positions and keywords differently.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType, MethodType
from typing import Any

from compiler.frontend.reachable import contents_of

_Step = tuple[str, Any]
_MAX_WRAPPERS = 8
_BY_KEY = ("get", "pop", "setdefault")
_SUBSCRIPTS = ("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR")
_PACKING = ("BUILD_LIST", "BUILD_TUPLE", "BUILD_MAP", "LIST_EXTEND", "LIST_TO_TUPLE", "CALL_INTRINSIC_1")
_NULL_FIRST = sys.version_info < (3, 13)  # Which side of a callee its PUSH_NULL is on.


@dataclass(frozen=True)
class Parameters:
    positional: tuple[str, ...] = ()
    movable: frozenset[str] = frozenset()
    """Those for which position and keyword are all one."""
    unordered: frozenset[str] | None = frozenset()
    """The keywords whose order cannot be seen. None for all."""
    codes: tuple[tuple[FunctionType, CodeType], ...] = ()
    """What was read."""


@dataclass
class _Uses:
    """What a function does with its `**kwargs`."""

    looks_up: bool = False
    """Whether it reads or writes any by name."""
    calls: list[tuple[Any, list[_Step]]] = field(default_factory=list)
    """For each call that is passed them, the callee if it is known, and the steps that load the other arguments."""
    may_see_order: bool = False


def parameters_of(forward: Any) -> Parameters:
    if type(forward) is MethodType:
        found = _read(forward.__func__, 0)
        return replace(found, positional=found.positional[1:])
    return _read(forward, 0)


def _read(function: Any, depth: int) -> Parameters:
    if type(function) is not FunctionType or depth > _MAX_WRAPPERS:
        return Parameters()
    code = function.__code__
    count, total = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    positional, named = code.co_varnames[:count], frozenset(code.co_varnames[code.co_posonlyargcount : total])
    own = Parameters(positional, named.intersection(positional), named, ((function, code),))
    if not code.co_flags & inspect.CO_VARKEYWORDS:
        return own
    args = code.co_varnames[total] if code.co_flags & inspect.CO_VARARGS else None
    steps = list(_steps(code))
    uses = _uses(function, steps, code.co_varnames[total + (args is not None)])
    if uses.may_see_order or any(callee is not uses.calls[0][0] for callee, _ in uses.calls):
        return own
    if not uses.calls:
        return replace(own, unordered=None)
    inner = _read(uses.calls[0][0], depth + 1)
    own = replace(own, unordered=None if inner.unordered is None else named | inner.unordered)
    own = replace(own, codes=own.codes + inner.codes)
    as_given = [("LOAD", name) for name in (*positional, args)]
    passes_on = all([step for step in loads if step[0] not in _PACKING] == as_given for _, loads in uses.calls)
    passes_on &= all(_unpacks_last(loads, count) for _, loads in uses.calls)
    if not passes_on or uses.looks_up or sum(value == args for _, value in steps) != len(uses.calls):
        return own
    movable = inner.movable.intersection(inner.positional[count:]) - named
    return replace(own, positional=inner.positional, movable=movable)


def _unpacks_last(loads: list[_Step], count: int) -> bool:
    """Whether these steps make `f(a, b, *args)` of `count` arguments and `args`, and nest none of them."""
    ops = [op for op, _ in loads if op not in ("LIST_TO_TUPLE", "CALL_INTRINSIC_1")]
    if not count:
        return ops == ["LOAD", "BUILD_MAP"]
    return ops == [*["LOAD"] * count, "BUILD_LIST", "LOAD", "LIST_EXTEND", "BUILD_MAP"] and loads[count][1] == count


def _steps(code: CodeType) -> Iterator[_Step]:
    """Its instructions and those of the code within it, with every load of a variable as a LOAD."""
    cells = code.co_cellvars + code.co_freevars
    for step in dis.get_instructions(code):
        op, value = step.opname, step.argval
        if op.startswith("LOAD_FAST") and "CLEAR" not in op:
            yield from (("LOAD", name) for name in (value if type(value) is tuple else (value,)) if name not in cells)
        elif op == "LOAD_DEREF":
            yield "LOAD", value
        elif op == "BINARY_OP" and step.argrepr == "[]":
            yield "BINARY_SUBSCR", None
        elif op.startswith("STORE_FAST") and type(value) is tuple:
            yield from (("STORE_FAST", name) for name in value)
        elif op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            yield "LOAD_CONST", None  # Text is not to be taken for a variable's name.
        elif op not in ("MAKE_CELL", "LOAD_CLOSURE", "EXTENDED_ARG"):
            yield op, value
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _steps(inner)


def _uses(function: FunctionType, steps: list[_Step], kwargs: str) -> _Uses:
    uses, code = _Uses(), function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for place, (op, value) in enumerate(steps):
        if op == "LOAD_GLOBAL" and value in ("locals", "vars", "eval", "exec"):
            uses.may_see_order = True
        if value != kwargs:
            continue
        first, second = [*steps[place + 1 : place + 3], ("", None), ("", None)][:2]
        if op != "LOAD":
            uses.may_see_order = True
        elif _is_lookup(first, second):
            uses.looks_up = True
        elif first[0] == "DICT_MERGE":
            start = place - 1
            while steps[start][0] in (*_PACKING, "LOAD_CONST") or (
                steps[start][0] == "LOAD" and steps[start][1] not in cells
            ):
                start -= 1
            callee, null = (steps[start], steps[start - 1]) if _NULL_FIRST else (steps[start - 1], steps[start])
            is_known = callee[0] == "LOAD" and callee[1] in cells and null[0] == "PUSH_NULL"
            held = contents_of(cells[callee[1]]) if is_known else []
            uses.calls.append((held[0] if held else None, steps[start + 1 : place]))
        else:
            uses.may_see_order = True
    return uses


def _is_lookup(first: _Step, second: _Step) -> bool:
    """Whether the two steps after a dict's load use it by key, or ask if it is empty."""
    if first[0] in ("LOAD_METHOD", "LOAD_ATTR"):
        return first[1] in _BY_KEY
    if first[0] in ("LOAD", "LOAD_CONST"):
        return second[0] in _SUBSCRIPTS
    return first[0] in ("CONTAINS_OP", "TO_BOOL") or first[0].startswith("POP_JUMP")
