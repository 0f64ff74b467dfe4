"""A model with the means to draw inputs for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Sizes:
    """A call's batch, and its other sizes as multiples of a family's own."""

    batch: int = 2
    length: float = 1.0
    height: float = 1.0
    width: float = 1.0


FIRST = Sizes()
Draw = Callable[[Sizes], Tensor]


@dataclass(frozen=True)
class Specimen:
    model: nn.Module
    args: tuple[Draw, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Each is a `Draw`, or a value that is passed as it is."""

    def inputs(self, device: str, dtype: torch.dtype, sizes: Sizes = FIRST) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Fresh values at each call."""

        def drawn(value: Any) -> Any:
            if not callable(value):
                return value
            tensor = value(sizes)
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        return tuple(map(drawn, self.args)), {name: drawn(value) for name, value in self.kwargs.items()}


def noise(*shape: int) -> Draw:
    return lambda sizes: torch.randn(sizes.batch, *shape)


def images(*shape: int) -> Draw:
    *planes, height, width = shape
    return lambda sizes: torch.randn(sizes.batch, *planes, round(height * sizes.height), round(width * sizes.width))


def waveforms(length: int) -> Draw:
    return lambda sizes: torch.randn(sizes.batch, round(length * sizes.length))


def integers(low: int, high: int) -> Draw:
    return lambda sizes: torch.randint(low, high, (sizes.batch,))


def tokens(low: int, high: int, length: int) -> Draw:
    return lambda sizes: torch.randint(low, high, (sizes.batch, round(length * sizes.length)))


def padding_mask(length: int) -> Draw:
    def draw(sizes: Sizes) -> Tensor:
        longest = round(length * sizes.length)
        return (torch.arange(longest) < torch.randint(longest // 2, longest, (sizes.batch, 1))).long()

    return draw
