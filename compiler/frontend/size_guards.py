"""Dynamo's guards on the sizes and strides of a call's tensors, without those on the model."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from compiler.engine.padded_runner import SizedGraph
from compiler.frontend.key import without_sizes
from compiler.ir.sizes import checker, evaluator
from compiler.ir.symbols import Values, box

Admitted = tuple[Values, list[tuple[int, Tensor]]]
"""A call's values, and each of its boxes with its place among the graph's inputs."""


class SizeGuards:
    """They judge only calls that differ in nothing but sizes from the last one that Dynamo let pass."""

    def __init__(self, sized: SizedGraph, arguments: Sequence[tuple[int, int]]) -> None:
        """`arguments` are pairs of a place among the graph's inputs and a position among the call's tensors."""
        symbols, positions = sized.symbols, dict(arguments)
        self._arguments, self._boxes, self._allows = arguments, symbols.boxes, sized.ladder.allows
        self._sources = [(kind, positions.get(place), dim) for kind, place, dim in symbols.sources]
        self._is_complete = sized.guards is not None and all(
            kind == "box" or position is not None for kind, position, _ in self._sources
        )
        self._hold = checker(sized.guards or ())
        self._layouts = evaluator([(symbols.types[place].shape, symbols.types[place].strides) for place in positions])
        self._numbers = evaluator([symbols.types[place] for place in symbols.boxes])
        self._last: tuple[Hashable, Values] | None = None

    def passed(self, key: Hashable, tensors: Sequence[Tensor], values: Values) -> None:
        # The model may branch on the sizes of a tensor that its graph does not take.
        takes_all = len({position for _, position in self._arguments}) == len(tensors)
        if self._is_complete and takes_all and _are_strided(tensors):
            self._last = without_sizes(key, tensors), values

    def check(self, key: Hashable, tensors: Sequence[Tensor]) -> Admitted | None:
        """None leaves it to Dynamo."""
        if (last := self._last) is None or not _are_strided(tensors) or without_sizes(key, tensors) != last[0]:
            return None
        values = tuple(
            [
                known if position is None else getattr(tensors[position], kind)(dim)
                for (kind, position, dim), known in zip(self._sources, last[1], strict=True)
            ]
        )
        if not (all(map(Tensor.numel, tensors)) and self._hold(values) and self._allows(values)):
            return None
        layouts = tuple([(tensors[position].shape, tensors[position].stride()) for _, position in self._arguments])
        if layouts != self._layouts(values):
            return None
        return values, list(zip(self._boxes, map(box, self._numbers(values)), strict=True))


def _are_strided(tensors: Sequence[Tensor]) -> bool:
    return all(each.layout is torch.strided and not each.is_nested for each in tensors)
