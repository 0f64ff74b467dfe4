"""Where the symbols of a graph get their values from, in a call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiler.ir.graph import TensorType

Values = tuple[Any, ...]
"""A number for each symbol."""


class Source(NamedTuple):
    kind: str
    """`size` or `stride` of the input at `place` along `dim`, or `box`: that input is a number."""
    place: int
    dim: int = 0


@dataclass(frozen=True)
class Symbols:
    sources: tuple[Source, ...]
    types: tuple[Any, ...]
    """For each input its `TensorType`, or for a box the number that it holds. Either may have `Size`s."""

    @cached_property
    def boxes(self) -> list[int]:
        return [place for place, each in enumerate(self.types) if not isinstance(each, TensorType)]

    def read(self, tensors: Sequence[Tensor]) -> Values:
        return tuple(
            [
                tensors[place].item() if kind == "box" else getattr(tensors[place], kind)(dim)
                for kind, place, dim in self.sources
            ]
        )


def has_negative_zero(values: Sequence[Any]) -> bool:
    """Buckets would take it for 0.0, which it equals."""
    return any(value == 0 and math.copysign(1, value) < 0 for value in values)


def box(number: Any) -> Tensor:
    """Of a number, or of a list of numbers of one type."""
    is_float = type(number[0] if type(number) is list else number) is float
    return torch.tensor(number, dtype=torch.float64 if is_float else None, device="cpu")
