"""Private RNG state for checks and timings, which must neither advance nor rewind torch's own generators."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.support.draw_patterns import draw_in_pattern, draws_are_patterned
from compiler.support.pacing import give_way
from compiler.support.torch_private import (
    TorchDispatchMode,
    fused_dropout,
    is_higher_order,
    schema_of,
    spare_dynamo_import,
)


class _State(threading.local):
    def __init__(self) -> None:
        self.is_private = False
        self.generators: dict[torch.device, torch.Generator] = {}


_state = _State()


@contextlib.contextmanager
def private_draws() -> Iterator[None]:
    """Makes plans and `Drawing` use private generators in this thread. Each block starts from the same seed."""
    before, _state.is_private = _state.is_private, True
    try:
        with _drawing_from({}):
            yield
    finally:
        _state.is_private = before


def repeating_private_draws(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its later calls draw the same private numbers as its first, which is to follow at once."""
    states, calls = _states(), itertools.count()

    def call(*args: Any) -> Any:
        with _drawing_from(states) if next(calls) else contextlib.nullcontext():
            return function(*args)

    return call


def _states() -> dict[torch.Generator, Tensor]:
    return {generator: generator.get_state() for generator in _state.generators.values()}


@contextlib.contextmanager
def _drawing_from(states: dict[torch.Generator, Tensor]) -> Iterator[None]:
    """A generator with no state there starts from the seed. Afterwards all go on where they were."""

    def restore(states: dict[torch.Generator, Tensor]) -> None:
        for generator in _state.generators.values():
            generator.set_state(states[generator]) if generator in states else generator.manual_seed(0)

    outer = _states()
    restore(states)
    try:
        yield
    finally:
        restore(outer)


def draws_are_private() -> bool:
    return _state.is_private


def private_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if device not in _state.generators:
        _state.generators[device] = torch.Generator(device).manual_seed(0)
    return _state.generators[device]


@functools.cache
def _argument_names(op: Any) -> list[str]:
    return [] if is_higher_order(op) else [argument.name for argument in schema_of(op).arguments]


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_argument_names(op), args, strict=False)) | kwargs


def op_draws(op: Any, named: dict[str, Any]) -> bool:
    """Whether this call of an ATen op uses random numbers. Attention and RNNs do so only for their dropout."""
    if rates := [name for name in ("dropout_p", "dropout") if name in _argument_names(op)]:
        return bool(named.get(rates[0])) and named.get("train") is not False
    is_seeded = not is_higher_order(op) and torch.Tag.nondeterministic_seeded in op.tags
    return is_seeded and named.get("train") is not False and named.get("training") is not False


def draw_privately(op: Any, named: dict[str, Any]) -> Any:
    """Call an op for which `op_draws` holds. A fused kernel's dropout takes no generator, so it is left out."""
    if rates := [name for name in ("dropout_p", "dropout") if name in named]:
        return _call(op, named | {rates[0]: 0.0})
    return draw_in_pattern(op, named, _draw) if draws_are_patterned() else _draw(op, named)


def _draw(op: Any, named: dict[str, Any]) -> Any:
    tensors = [value for value in named.values() if isinstance(value, Tensor)]
    generator = private_generator(torch.device(named.get("device") or (tensors[0].device if tensors else "cpu")))
    if op is torch.ops.aten.native_dropout.default:
        return _dropout(named["input"], 1 - named["p"], generator)
    if twin := _overload_with_generator(op):
        return _call(twin, named | {"generator": generator})
    return _call(op, named)


def _call(op: Any, named: dict[str, Any]) -> Any:
    positional = [each.name for each in schema_of(op).arguments if not each.kwarg_only]
    count = next((place for place, name in enumerate(positional) if name not in named), len(positional))
    keywords = {name: value for name, value in named.items() if name not in positional[:count]}
    return op(*(named[name] for name in positional[:count]), **keywords)


@functools.cache
def _overload_with_generator(op: Any) -> Any:
    def others(each: Any) -> list[tuple[str, str]]:
        return [(one.name, str(one.type)) for one in schema_of(each).arguments if one.name != "generator"]

    overloads = [getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()]
    return next(
        (each for each in overloads if "generator" in _argument_names(each) and others(each) == others(op)), None
    )


def _dropout(x: Tensor, keep: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    if x.is_cuda and 0 < keep < 1 and x.numel():
        result, mask = fused_dropout(x, keep, generator)
        return result, mask.view(torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(keep, generator=generator)
    return x * mask * (1 / keep if keep else 0.0), mask


class Drawing(TorchDispatchMode):
    """A dispatch mode that gives eager code the same random numbers as a plan under `private_draws`."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        spare_dynamo_import(self)
        self.count = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        give_way()
        named = named_arguments(func, args, kwargs or {})
        if not op_draws(func, named):
            return func(*args, **(kwargs or {}))
        self.count += 1
        return draw_privately(func, named)
