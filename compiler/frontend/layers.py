"""Dynamo gives like layers, and like models, one graph. A program is tied to its weights, so each needs its own."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Generic, TypeVar

from torch import Tensor, nn

Value = TypeVar("Value")


class Layers(Generic[Value]):
    """Values by the identity of their weights, which are held weakly.

    When one weight is replaced, the value becomes a spare for the new set. When all parameters are gone, so is the
    model, and the value is dropped with the memory that it holds.
    """

    def __init__(self) -> None:
        self.made = 0
        """How many values were compiled, for the caller to count."""
        self._values: dict[tuple[int, ...], tuple[Value, list[weakref.ref[Tensor]]]] = {}
        self._spares: dict[object, tuple[Value, list[weakref.ref[Tensor]]]] = {}

    def find(self, weights: Sequence[Tensor]) -> Value | None:
        found = self._values.get(tuple(map(id, weights)))
        return found[0] if found else None

    def take_spare(self) -> Value | None:
        try:
            return self._spares.popitem()[1][0]
        except KeyError:
            return None

    def add(self, weights: Sequence[Tensor], value: Value) -> None:
        key, token = tuple(map(id, weights)), object()
        parameters = [weakref.ref(weight) for weight in weights if isinstance(weight, nn.Parameter)]

        def on_death(reference: object) -> None:
            if entry := self._values.pop(key, None):
                self._spares[token] = entry
            if parameters and all(parameter() is None for parameter in parameters):
                self._spares.pop(token, None)

        self._values[key] = value, [weakref.ref(weight, on_death) for weight in weights]
