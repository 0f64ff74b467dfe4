"""Finds the one model's call that a cell is there to make, which can then be warmed up and repeated."""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from compiler.frontend.dropin import CompiledFunction
from compiler.support.source_files import is_installed

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_ENTRIES = ("forward", "generate")


def lone_call(tree: ast.Module, variables: Mapping[str, Any]) -> ast.Call | None:
    """The call that ends the code, if it is all that there is, or all but the making of its model and inputs."""
    statements = list(_flattened(tree.body))
    last = statements[-1].value if statements and isinstance(statements[-1], ast.Expr | ast.Assign) else None
    if not isinstance(last, ast.Call):
        return None
    callee = last.func.value if isinstance(last.func, ast.Attribute) and last.func.attr in _ENTRIES else last.func
    names = {node.id for node in ast.walk(callee) if isinstance(node, ast.Name)}
    builders = [statement for statement in statements[:-1] if names & _bound(statement)]
    if len(statements) > 1 and (not builders or isinstance(callee, ast.Attribute)):
        return None
    if len(statements) == 1 and not runs_model(_value(last.func, variables)):
        return None
    made = {name for each in statements[:-1] if not isinstance(each, ast.ClassDef) for name in _bound(each)}
    for call in (call for statement in statements if statement not in builders for call in _calls(statement)):
        if call is not last and (ast.unparse(call.func) in made or runs_model(_value(call.func, variables), own=True)):
            return None
    return last


def runs_model(callee: Any, own: bool = False) -> bool:
    """Whether it is a module, or a function that is not torch's. With `own`, nor any library's."""
    if isinstance(callee, nn.Module | CompiledFunction):
        return True
    function = inspect.unwrap(getattr(callee, "__func__", callee)) if inspect.isroutine(callee) else None
    if not inspect.isfunction(function):
        return False
    is_method = isinstance(getattr(callee, "__self__", None), nn.Module)
    if (function.__module__ or "").partition(".")[0] == "torch":
        return is_method and function.__name__ in _ENTRIES
    return is_method or not (own and is_installed(function.__code__.co_filename))


def _flattened(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        yield from _flattened(statement.body) if isinstance(statement, ast.With) else [statement]


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return set()
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _calls(node: ast.AST) -> Iterator[ast.Call]:
    if isinstance(node, ast.Call):
        yield node
    for child in () if isinstance(node, _DEFINITIONS) else ast.iter_child_nodes(node):
        yield from _calls(child)


def _value(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """What a name, or an attribute or constant item of one, stands for now. No call is made to find out."""
    with contextlib.suppress(Exception):
        if isinstance(node, ast.Name):
            return variables[node.id]
        if isinstance(node, ast.Attribute):
            return getattr(_value(node.value, variables), node.attr)
        if isinstance(node, ast.Subscript):
            holder = _value(node.value, variables)
            if isinstance(holder, nn.Module) or type(holder) in (list, tuple, dict):
                return holder[ast.literal_eval(node.slice)]  # type: ignore[index]
    return None
