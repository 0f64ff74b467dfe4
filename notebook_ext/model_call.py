"""Finds the model and its inputs among the calls that a cell makes.

Only values can tell a model from `print`, so each call outside a definition is rewritten to show its callee and
arguments to a recorder. The call itself stays in the user's frame, and everything is evaluated once.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from compiler.support.autocast import Autocast, autocasting, current_autocast
from compiler.support.source_files import is_installed, is_standard_library
from compiler.support.torch_private import pytree

RECORDER = "__nbtune_recorder__"


@dataclass(frozen=True)
class Site:
    """One call in the cell's text."""

    callee: str
    statement: int


@dataclass(frozen=True)
class ModelCall:
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    autocast: Autocast
    gradients: bool

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """Re-enter the autocast and the gradient mode that the call ran under."""
        with torch.set_grad_enabled(self.gradients), autocasting(self.autocast):
            yield

    def variable(self, namespace: dict[str, Any]) -> str:
        """`net_compiled` for `net(x)` and `net.forward(x)`, and `unet_compiled` for `pipe.unet(x)`."""
        written = self.site.callee.removesuffix(".forward").rpartition(".")[2]
        holders = (name for name, value in namespace.items() if value is self.model and not name.startswith("_"))
        return f"{written if written.isidentifier() else next(holders, 'model')}_compiled"


class Recorder(ast.NodeTransformer):
    """`visit` rewrites a cell, which then runs with this object under the name `RECORDER`."""

    def __init__(self, wanted: str | None) -> None:
        self.found: ModelCall | None = None
        self._wanted = wanted
        self._sites: list[Site] = []
        self._statement = 0
        self._callees: dict[int, Any] = {}
        self._args: dict[int, tuple[Any, ...]] = {}

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda | ast.GeneratorExp):
            return node  # These may run after the cell, when the recorder is gone.
        self._statement += isinstance(node, ast.stmt)
        return super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        """`f(a, k=b)` becomes `callee(0, f)(*args(0, a), **kwargs(0, k=b))`."""
        site = Site(ast.unparse(node.func), self._statement)
        self.generic_visit(node)
        if self._wanted not in (None, site.callee):
            return node
        index = ast.Constant(len(self._sites))
        self._sites.append(site)

        def show(method: str, args: list[ast.expr], keywords: list[ast.keyword]) -> ast.Call:
            return ast.Call(ast.Attribute(ast.Name(RECORDER, ast.Load()), method, ast.Load()), [index, *args], keywords)

        node.func = show("callee", [node.func], [])
        node.args = [ast.Starred(show("args", node.args, []), ast.Load())]
        node.keywords = [ast.keyword(None, show("kwargs", [], node.keywords))]
        return ast.fix_missing_locations(node)

    def callee(self, index: int, value: Any) -> Any:
        self._callees[index] = value
        return value

    def args(self, index: int, /, *args: Any) -> tuple[Any, ...]:
        self._args[index] = args
        return args

    def kwargs(self, index: int, /, **kwargs: Any) -> dict[str, Any]:
        model, args = _module_behind(self._callees.pop(index)), self._args.pop(index)
        if self._wanted or _could_be_model(model, args, kwargs):
            call = ModelCall(model, args, kwargs, self._sites[index], current_autocast(), torch.is_grad_enabled())
            if self.found is None or _displaces(call, self.found):
                self.found = call
        return kwargs


def _module_behind(callee: Any) -> Any:
    is_forward = (
        inspect.ismethod(callee) and isinstance(callee.__self__, nn.Module) and callee == callee.__self__.forward
    )
    return callee.__self__ if is_forward else callee


def _could_be_model(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if isinstance(callee, nn.Module):
        return True
    function = _function_behind(callee)
    if function is None or (function.__module__ or "").partition(".")[0] == "torch":
        return False
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves((args, kwargs)))


def _displaces(later: ModelCall, earlier: ModelCall) -> bool:
    """Whether the later call is the model's: yes, but for `plt.imshow(y)` after it or `loss(model(x), y)`."""
    if _is_library_function(later.model):
        return _is_library_function(earlier.model)
    wraps_it = later.site != earlier.site and later.site.statement == earlier.site.statement
    return not (wraps_it and _has_weights(earlier.model) and not _has_weights(later.model))


def _function_behind(callee: Any) -> Any:
    while isinstance(callee, functools.partial):
        callee = callee.func
    function = callee.__func__ if inspect.ismethod(callee) else callee
    return inspect.unwrap(function) if inspect.isfunction(function) else None


def _is_library_function(callee: Any) -> bool:
    code = getattr(_function_behind(callee), "__code__", None)
    if code is None or isinstance(getattr(callee, "__self__", None), nn.Module):
        return False
    return is_installed(code.co_filename) or is_standard_library(code.co_filename)


def _has_weights(model: Any) -> bool:
    return isinstance(model, nn.Module) and next(model.parameters(), None) is not None
