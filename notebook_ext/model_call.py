"""Finds the model and its inputs among the calls that a cell makes.

Only values can tell a model from `print`, so each call outside a definition is rewritten to show its callee and
arguments to a recorder. The call itself stays in the user's frame, and everything is evaluated once.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from compiler.frontend.private_copy import Call
from compiler.support.autocast import Autocast, autocasting, current_autocast
from compiler.support.source_files import is_installed, is_standard_library
from compiler.support.torch_private import pytree
from notebook_ext import cell_job
from notebook_ext.cell_job import CellJob

RECORDER = "__nbtune_recorder__"


@dataclass(frozen=True)
class Site:
    """One call in the cell's text."""

    callee: str
    statement: int
    is_in_loop: bool = False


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
        return variable_for(self.site.callee.removesuffix(".forward"), self.model, namespace)


def variable_for(expression: str, model: Any, namespace: dict[str, Any]) -> str:
    written = expression.rpartition(".")[2]
    holders = (name for name, value in namespace.items() if value is model and not name.startswith("_"))
    return f"{written if written.isidentifier() else next(holders, 'model')}_compiled"


class Recorder(ast.NodeTransformer):
    """`visit` rewrites a cell, which then runs with this object under the name `RECORDER`."""

    def __init__(self, wanted: str | None, job: CellJob | None = None) -> None:
        """Without a `job`, only plain calls are looked for."""
        self.found: ModelCall | None = None
        self.unfinished: Call | None = None
        """A model's call that has begun and not returned."""
        self._wanted, self._job = wanted, job
        self._is_in_loop, self._turns = False, 0
        self._loop, self._is_training = ExitStack(), False
        self._running: dict[int, ExitStack] = {}
        self._sites: list[Site] = []
        self._statement = 0
        self._callees: dict[int, Any] = {}
        self._args: dict[int, tuple[Any, ...]] = {}

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda | ast.GeneratorExp):
            return node  # These may run after the cell, when the recorder is gone.
        self._statement += isinstance(node, ast.stmt)
        if not isinstance(node, ast.For | ast.While):
            return super().visit(node)
        if self._is_in_loop or self._wanted or not self._job:
            return super().visit(node)
        trains, self._is_in_loop = ast.Constant(cell_job.trains(node)), True
        loop, self._is_in_loop = super().visit(node), False
        within = ast.With([ast.withitem(_recorder("loop", [trains], []))], [loop])
        return ast.fix_missing_locations(ast.copy_location(within, node))

    @property
    def ends_in_job(self) -> bool:
        """Whether a job's call or loop came after the last plain call of a model."""
        if not (self._job and self._job.turns):
            return False
        return self.found is None or self._job.turns > self._turns or _is_library_function(self.found.model)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        """`f(a, k=b)` becomes `result(0, callee(0, f)(*args(0, a), **kwargs(0, k=b)))`."""
        site = Site(ast.unparse(node.func), self._statement, self._is_in_loop)
        self.generic_visit(node)
        if self._wanted and _bare(self._wanted) != _bare(site.callee):
            return node
        index = ast.Constant(len(self._sites))
        self._sites.append(site)

        def show(method: str, args: list[ast.expr], keywords: list[ast.keyword]) -> ast.Call:
            return _recorder(method, [index, *args], keywords)

        node.func = show("callee", [node.func], [])
        node.args = [ast.Starred(show("args", node.args, []), ast.Load())]
        node.keywords = [ast.keyword(None, show("kwargs", [], node.keywords))]
        return ast.fix_missing_locations(ast.copy_location(show("result", [node], []), node))

    def loop(self, trains: bool) -> ExitStack:
        """Around an outermost loop. From when it turns out to train, it is one run of the job."""
        self._is_training = False
        if trains:
            self._train()
        return self._loop

    def _train(self) -> None:
        if self._job and not self._is_training:
            self._is_training = True
            self._loop.enter_context(self._job.running())

    def callee(self, index: int, value: Any) -> Any:
        self.unfinished = None  # Its error was caught.
        if self._job and self._sites[index].is_in_loop and cell_job.is_training_step(value):
            self._train()
            self._callees[index] = None
            return self._job.step(value)
        self._callees[index] = value
        return value

    def args(self, index: int, /, *args: Any) -> tuple[Any, ...]:
        self._args[index] = args
        return args

    def kwargs(self, index: int, /, **kwargs: Any) -> dict[str, Any]:
        callee, args, site = self._callees.pop(index), self._args.pop(index), self._sites[index]
        model, has_tensors = _module_behind(callee), _has_tensors(args, kwargs)
        if self._job:
            holder = cell_job.holder_of(callee, has_tensors)
            if holder is not None or (not self._wanted and cell_job.may_run_models(callee, has_tensors)):
                name = site.callee.rpartition(".")[0] if inspect.ismethod(callee) else site.callee
                self.result(index, None)
                self._running[index] = ExitStack()
                self._running[index].enter_context(self._job.running(None if holder is None else (name, holder)))
                return kwargs
        if self._wanted or _could_be_model(model, has_tensors):
            call = ModelCall(model, args, kwargs, site, current_autocast(), torch.is_grad_enabled())
            self.unfinished = None if _is_library_function(model) else (model, args, kwargs)
            if self.found is None or _displaces(call, self.found):
                self.found, self._turns = call, self._job.turns if self._job else 0
        return kwargs

    def result(self, index: int, value: Any) -> Any:
        self.unfinished = None
        if running := self._running.pop(index, None):
            running.close()
        return value

    def stop(self, error: BaseException | None) -> None:
        """Ends the runs of calls that have raised."""
        while self._running:
            self._running.popitem()[1].__exit__(error and type(error), error, None)  # type: ignore[arg-type]


def _recorder(method: str, args: list[ast.expr], keywords: list[ast.keyword]) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(RECORDER, ast.Load()), method, ast.Load()), args, keywords)


def _bare(expression: str) -> str:
    """Either kind of quotes may be typed, and an option's own parsing may have taken them."""
    return re.sub(r"""['"\s]""", "", expression)


def _module_behind(callee: Any) -> Any:
    is_forward = (
        inspect.ismethod(callee) and isinstance(callee.__self__, nn.Module) and callee == callee.__self__.forward
    )
    return callee.__self__ if is_forward else callee


def _could_be_model(callee: Any, has_tensors: bool) -> bool:
    if isinstance(callee, nn.Module):
        return True
    function = _function_behind(callee)
    return function is not None and (function.__module__ or "").partition(".")[0] != "torch" and has_tensors


def _has_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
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
