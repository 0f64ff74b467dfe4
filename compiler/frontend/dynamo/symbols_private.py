"""Tells Dynamo which sizes and floats are symbolic, with no mark on the user's tensors."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import config
from torch._dynamo.source import LocalSource, is_from_local_source
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import SymNodeVariable, UserFunctionVariable, builder, lazy
from torch.fx.experimental.symbolic_shapes import DimDynamic

from compiler.capture.ones import LAYOUT_QUERIES, minds_ones
from compiler.capture.shape_env_private import oblivious_op, size_oblivious
from compiler.frontend.dynamo.growth_private import overgrown_size
from compiler.frontend.dynamo.hooks_private import Hook, callee, hooked, method_name
from compiler.frontend.dynamo.trace import Trace
from compiler.frontend.dynamo.varying import NotGeneral, Varying

_ARGUMENTS = ("L['args']", "L['kwargs']")


class SymbolRules:
    """For one trace. With no `varying`, all is static. `tensors` are the call's, if the frame is the whole call."""

    def __init__(
        self, varying: Varying | None = None, tensors: Sequence[Tensor] | None = None, function: str = ""
    ) -> None:
        self._varying, self._is_whole, self._function = varying, tensors is not None, function
        dims = varying.dims if varying else {}
        self.seen = {id(each): dims[place] for place, each in enumerate(tensors or ()) if place in dims}
        """By a tensor's identity, the dimensions that are known to vary."""
        self.floats: set[str] = set()
        """The sources of those that were made inputs."""
        self._places = {id(each): place for place, each in enumerate(tensors or ())}
        self._arguments: dict[str, tuple[int, int]] = {}
        """By its source, a tensor's position and rank."""
        self._has_sizes = self._reads_layouts = self.is_overgrown = False
        self._is_oblivious = bool(varying and varying.is_broad and self._is_whole)

    def are_to_blame(self, trace: Trace) -> bool:
        """Whether it may have gone better with fewer symbols."""
        if self.is_overgrown:
            return True
        if self._is_oblivious and (self._reads_layouts or (trace.graph is not None and minds_ones(trace.graph))):
            return True
        expects_whole = self._is_whole and self._varying is not None and self._varying.may_be_whole
        return bool(self.floats or self._has_sizes) and bool(
            trace.breaks if expects_whole else any(each.is_crash for each in trace.breaks)
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        hooks: list[Hook] = [
            (builder, "_automatic_dynamic", self._choose_dims),
            (builder.VariableBuilder, "__call__", self._wrap_number),
            (lazy.LazyConstantVariable, "create", self._defer_number),
            (InstructionTranslatorBase, "call_function", self._call),
        ]
        with contextlib.ExitStack() as stack:
            stack.enter_context(hooked(hooks))
            if self._is_oblivious:
                stack.enter_context(size_oblivious())
            yield

    def _choose_dims(
        self, original: Callable[..., Any], tensor: Any, tx: Any, source: Any, is_static: bool, *rest: Any, **more: Any
    ) -> Any:
        context = original(tensor, tx, source, is_static, *rest, **more)
        if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested:
            dims = set() if is_static else self._dims_of(tensor, source)
            if self._varying and (place := self._places.get(id(tensor))) is not None:
                self._arguments[source.name] = place, tensor.dim()
                dims = {dim for dim in dims if (place, dim) not in self._varying.fixed}
            for dim in range(tensor.dim()):
                context.dynamic_sizes[dim] = DimDynamic.DYNAMIC if dim in dims else DimDynamic.STATIC
                context.constraint_sizes[dim] = None
            self._has_sizes |= bool(dims)
        return context

    def _dims_of(self, tensor: Tensor, source: Any) -> set[int]:
        varying = self._varying
        if not (varying and varying.dims and tensor.numel() and is_from_local_source(source)):
            return set()
        large = {dim for dim, size in enumerate(tensor.shape) if size > 1}
        if not self._is_whole:  # Nothing tells which of an activation's sizes come from the call's.
            return large
        seen = self.seen.get(id(tensor), frozenset())
        if not (varying.is_broad and source.name.startswith(_ARGUMENTS)):
            return large & seen
        return large | seen | ({0} if seen else set())  # A size of 1 is mostly for broadcasting, except a batch's.

    def _is_symbolic(self, value: Any, source: Any) -> bool:
        if not (varying := self._varying) or source is None:
            return False
        if type(value) is int:  # Before a graph break, it may have been read from a shape.
            return bool(varying.dims) and not self._is_whole and value > 1 and type(source) is LocalSource
        if type(value) is not float or not math.isfinite(value):
            return False
        name = f"{self._function} {source.name}"
        is_argument = varying.has_floats and source.name.startswith(_ARGUMENTS)
        if found := (varying.floats.varies(name, value) or is_argument) and name not in varying.floats.rigid:
            self.floats.add(name)
        return found

    def _defer_number(self, original: Callable[..., Any], value: Any, source: Any, **options: Any) -> Any:
        """Dynamo would take it for a constant before it asks."""
        if self._is_symbolic(value, source):
            return lazy.LazyVariableTracker(lazy.LazyCache(value, source), source=source, **options)
        return original(value, source, **options)

    def _wrap_number(self, original: Callable[..., Any], wrapper: Any, value: Any) -> Any:
        if not self._is_symbolic(value, wrapper.source):
            return original(wrapper, value)
        with config.patch(specialize_float=False, specialize_int=False, assume_static_by_default=False):
            return (
                wrapper.wrap_symfloat(value) if type(value) is float else wrapper.wrap_symint(value, DimDynamic.DYNAMIC)
            )

    def _call(self, original: Callable[..., Any], tx: Any, fn: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._reads_layouts |= (method_name(fn) or getattr(callee(fn), "__name__", None)) in LAYOUT_QUERIES
        if self.floats and callee(fn) is torch.nn.functional.dropout:
            rate = kwargs.get("p", args[1] if len(args) > 1 else None)
            if rate is not None and isinstance(rate.realize(), SymNodeVariable):
                fn = UserFunctionVariable(_dropout)  # type: ignore[arg-type]
        with oblivious_op(callee(fn) if self._has_sizes else None):
            original(tx, fn, args, kwargs)
        if self._has_sizes and (size := overgrown_size(tx.output.graph)) and self._gives_up(*size):
            self.is_overgrown = True
            raise NotGeneral

    def _gives_up(self, source: str, dim: int) -> bool:
        assert self._varying is not None
        if source not in self._arguments:
            return not self._varying.is_promised
        place, rank = self._arguments[source]
        return self._varying.fix(place, dim, rank)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Torch's own op takes the rate only as a constant."""
    if not 0 < p < 1:
        return torch.nn.functional.dropout(input, float(bool(p)) if 0 <= p <= 1 else 2.0, training, inplace)
    if not training:
        return input
    kept = input * (torch.rand_like(input, dtype=torch.float32) >= p) * (1 / (1 - p))
    return input.copy_(kept) if inplace else kept
