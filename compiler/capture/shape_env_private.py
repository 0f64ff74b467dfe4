"""Symbols to trace with, and the guards that a trace puts on them."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import _meta_registrations
from torch._dynamo.source import ConstantSource
from torch._functorch._aot_autograd import graph_compile
from torch._subclasses import fake_impls
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from compiler.capture.symbols_private import Translator, expression_of
from compiler.ir import sizes
from compiler.ir.sizes import Size


@contextlib.contextmanager
def size_oblivious() -> Iterator[None]:
    """Within it a trace does not take for granted that a size is, or is not, 1. Floats stay arguments of their ops."""
    with (
        _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        _keeping_floats(),
        _guarding_slices(),
        mock.patch.object(_meta_registrations, "div_rtn", operator.floordiv),  # Torch 2.11's guards on parity.
    ):
        yield


@contextlib.contextmanager
def _guarding_slices() -> Iterator[None]:
    """A slice whose bounds may be negative would get an unknown size, as on torch 2.11 would any that may be short."""
    op, table, is_old = torch.ops.aten.slice.Tensor, fake_impls.op_implementations_dict, torch.__version__ < "2.14"
    own = table[op]

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not (is_old or any(isinstance(each, torch.SymInt) for each in (*args, *kwargs.values()))):
            return own(*args, **kwargs)
        with _config.patch(backed_size_oblivious=False):  # type: ignore[attr-defined]
            return own(*args, **kwargs)

    table[op] = guarded
    try:
        yield
    finally:
        table[op] = own


@contextlib.contextmanager
def oblivious_op(target: Any) -> Iterator[None]:
    """Around an op in a size-oblivious trace. Attention asks whether a size is 1 only to choose its backend."""
    if target is not torch.nn.functional.scaled_dot_product_attention or not _config.backed_size_oblivious:
        yield
        return
    thread, evaluate = threading.get_ident(), ShapeEnv.evaluate_expr

    def without_ones(env: ShapeEnv, expression: Any, *args: Any, **kwargs: Any) -> Any:
        is_test = isinstance(expression, sympy.Eq | sympy.Ne) and expression.rhs == 1 and expression.lhs.is_Symbol
        if is_test and threading.get_ident() == thread and env.replace(expression.lhs).is_Symbol:
            return sympy.false if isinstance(expression, sympy.Eq) else sympy.true
        return evaluate(env, expression, *args, **kwargs)

    with mock.patch.object(ShapeEnv, "evaluate_expr", without_ones):
        yield


def _keeping_floats() -> Any:
    """Torch would turn a float that varies into a tensor for a few ops, and fix its value for all others."""
    thread, tensorify = threading.get_ident(), graph_compile.tensorify_python_scalars

    def for_other_threads(*args: Any) -> None:
        if threading.get_ident() != thread:
            tensorify(*args)

    return mock.patch.object(graph_compile, "tensorify_python_scalars", for_other_threads)


class Environment:
    """Symbols for one trace to ATen ops, which collects the guards that those ops put on them."""

    def __init__(self, hints: Sequence[int | float]) -> None:
        self.shape_env, self.translate = ShapeEnv(specialize_zero_one=False, duck_shape=False), Translator()
        self._numbers = [self._create(place, hint) for place, hint in enumerate(hints)]
        self._symbols = list(map(expression_of, self._numbers))
        for number in self._numbers:
            self.translate.adopt(number)

    def number(self, size: Any) -> Any:
        if isinstance(size, tuple):
            return tuple(map(self.number, size))
        if type(size) is not Size:
            return size
        if size.op == sizes.SYMBOL:
            return self._numbers[size.args[0]]
        function = {"max": torch.sym_max, "min": torch.sym_min}.get(size.op, sizes.FUNCTIONS[size.op])
        return function(*map(self.number, size.args))

    def conditions(self) -> list[Any]:
        env = self.shape_env
        checks = [each.expr for group in env.deferred_runtime_asserts.values() for each in group]
        found = [*(guard.expr for guard in env.guards), *checks]
        for symbol in self._symbols:
            bounds = env.var_to_range[symbol]
            found += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
            found += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
        conditions = list(map(self.translate.translate, found))
        # SymPy takes these for granted, and so would not keep them as expressions.
        conditions += [
            sizes.apply("ge", self.translate.translate(each), 1) for each in self._symbols if each.is_positive
        ]
        return [each for each in dict.fromkeys(conditions) if each is not True]

    def _create(self, place: int, hint: int | float) -> Any:
        env, source = self.shape_env, ConstantSource(f"size{place}")
        is_size = type(hint) is int and hint > 0
        symbol = env.create_symbol(hint, source, DimDynamic.DYNAMIC, None, is_size or None, True)  # type: ignore[arg-type]
        if type(hint) is float:
            return env.create_symfloatnode(symbol, hint=hint, source=source)
        if is_size:
            env.constrain_symbol_range(symbol, 1, env.var_to_range[symbol].upper)
        return env.create_symintnode(symbol, hint=int(hint), source=source)
