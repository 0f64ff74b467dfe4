"""A model with the means to draw inputs for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

BATCH = 2
Draw = Callable[[], Tensor]


@dataclass(frozen=True)
class Specimen:
    model: nn.Module
    args: tuple[Draw, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Each is a `Draw`, or a value that is passed as it is."""

    def inputs(self, device: str, dtype: torch.dtype) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Fresh values at each call."""

        def drawn(value: Any) -> Any:
            if not callable(value):
                return value
            tensor = value()
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        return tuple(map(drawn, self.args)), {name: drawn(value) for name, value in self.kwargs.items()}


def noise(*shape: int) -> Draw:
    return lambda: torch.randn(BATCH, *shape)


def integers(low: int, high: int, *shape: int) -> Draw:
    return lambda: torch.randint(low, high, (BATCH, *shape))


def padding_mask(length: int) -> Draw:
    return lambda: (torch.arange(length) < torch.randint(length // 2, length, (BATCH, 1))).long()
