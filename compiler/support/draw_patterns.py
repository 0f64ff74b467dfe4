"""Random numbers that depend on an element's coordinates, and not on its tensor's shape or layout.

A bucket's plan draws for its padding too, so it and eager would otherwise draw other numbers from one seed.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Draw = Callable[[Any, dict[str, Any]], Any]

_PERIOD = 1021  # A prime: so many numbers are drawn.
_FILLS = (
    "rand_like randn_like randint_like uniform normal normal_functional random exponential cauchy geometric log_normal"
)


class _State(threading.local):
    is_on = False


_state = _State()


@contextlib.contextmanager
def patterned_draws() -> Iterator[None]:
    """Applies to this thread's private draws."""
    before, _state.is_on = _state.is_on, True
    try:
        yield
    finally:
        _state.is_on = before


def draws_are_patterned() -> bool:
    return _state.is_on


def draw_in_pattern(op: Any, named: dict[str, Any], draw: Draw) -> Any:
    """`draw` calls a random op as it is."""
    name, x = op.overloadpacket.__name__, named.get("self")
    tensors = [each for each in named.values() if isinstance(each, Tensor)]

    def standard(source: Any, shape: Sequence[int]) -> Tensor:
        return _spread(draw(source, {"size": [_PERIOD], "dtype": torch.float32, "device": tensors[0].device}), shape)

    if name == "native_dropout":
        x, keep = named["input"], 1 - named["p"]
        mask = torch.empty_like(x, dtype=torch.bool).copy_(standard(torch.ops.aten.rand.default, x.shape) < keep)
        return x * mask * (1 / keep if keep else 0.0), mask
    if not tensors and "size" in named:
        return _spread(draw(op, named | {"size": [_PERIOD]}), named["size"])
    if name == "normal" and x is None:
        mean, std = named["mean"], named.get("std", 1)
        noise = standard(torch.ops.aten.randn.default, torch.broadcast_shapes(*(each.shape for each in tensors)))
        return noise.to(tensors[0].dtype) * std + mean
    if x is not None and name == "multinomial":
        count, uniform = named["num_samples"], functools.partial(standard, torch.ops.aten.rand.default)
        if not named.get("replacement"):
            return (x / -uniform(x.shape).log()).topk(count).indices
        sums = x.double().cumsum(-1)
        return torch.searchsorted(sums, uniform([*x.shape[:-1], count]) * sums[..., -1:], right=True)
    if x is not None and name == "poisson":  # Roughly, which is enough to compare two runs.
        values = (x + x.sqrt() * standard(torch.ops.aten.randn.default, x.shape)).round().clamp_min(0).to(x.dtype)
    elif x is not None and name.rstrip("_") == "bernoulli":
        chance = x if op is torch.ops.aten.bernoulli.default else named.get("p", 0.5)
        values = (standard(torch.ops.aten.rand.default, x.shape) < chance).to(x.dtype)
    elif x is not None and len(tensors) == 1 and name.rstrip("_") in _FILLS.split():
        plain = {key: value for key, value in named.items() if key != "memory_format"}
        values = _spread(draw(op, plain | {"self": x.new_empty(_PERIOD)}), x.shape)
    else:
        return draw(op, named)
    return (x if name.endswith("_") else torch.empty_like(x, dtype=values.dtype)).copy_(values)


def _spread(values: Tensor, shape: Sequence[int]) -> Tensor:
    index = torch.zeros((), dtype=torch.int32, device=values.device)
    for size in shape:
        index = (index[..., None] * 37 + torch.arange(size, dtype=torch.int32, device=values.device)) % _PERIOD
    return values.index_select(0, index.reshape(-1)).view(index.shape)
