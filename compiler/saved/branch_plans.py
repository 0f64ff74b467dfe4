"""The buckets of one of a loaded model's graphs, and a checked runner for each."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from compiler.capture.fx_import import Captured
from compiler.engine.buckets import Bucket, Ladder
from compiler.engine.covering import covering
from compiler.engine.padded_graph import Padding
from compiler.engine.settings import Fallback, Settings
from compiler.ir.graph import Graph
from compiler.ir.sizes import apply, symbol
from compiler.ir.symbols import Values
from compiler.padding.padder import NoRule
from compiler.runtime.constant_folding import ConstantFolder
from compiler.saved.checked_runner import CheckedRunner
from compiler.saved.graphs import check_types
from compiler.saved.ranges import Branch, Shapes
from compiler.saved.runner import FileRunner, captured_of

_SMALLER_BUCKETS = 8  # As many as `up_to` compiles, so that these are the ones that were tuned.
_REMEMBERED = 32


class _Stored(NamedTuple):
    captured: Captured
    training: None = None


class Buckets:
    """Calls wait for a plan that is not there, so a graph has only a few buckets, whatever sizes come."""

    def __init__(self, branch: Branch, largest: Shapes, constants: Sequence[Tensor], device_type: str) -> None:
        self.branch, self._device_type = branch, device_type
        bounds = [
            apply(op, symbol(number), shapes[position][dim])
            for number, (position, dim) in enumerate(branch.domain.sources)
            for op, shapes in (("le", largest), ("eq", branch.domain.shapes))
        ]
        self._ladder = Ladder(branch.contents.graph, [*branch.domain.conditions, *bounds], device_type)
        self._lowered = _Stored(captured_of(branch.contents, constants))
        self.exact: dict[int, str] = {}
        """The symbols that cannot be padded, each with the reason."""
        self.padding = functools.lru_cache(_REMEMBERED)(self._pad)
        self._menu = functools.lru_cache(_REMEMBERED)(self._cover)

    def bucket_for(self, values: Values) -> Bucket:
        """The cheapest that serves these sizes. If none does, one with no padding."""
        while padded := frozenset(range(len(values))).difference(self.exact):
            try:
                held = (each for each in self._candidates(values, padded) if each.holds(values, self._ladder.sizes))
                return next((each for each in held if self.padding(each).serves(values)), Bucket(values, frozenset()))
            except NoRule as refusal:
                self.keep_exact(refusal.symbols & padded or padded, refusal.op)
        return Bucket(values, frozenset())

    def keep_exact(self, symbols: frozenset[int], reason: str) -> None:
        self.exact = dict.fromkeys(symbols, reason) | self.exact

    def below(self, bucket: Bucket) -> Values:
        """Sizes that it serves, and that leave some padding for a check to see."""
        values, padding = bucket.values, self.padding(bucket)
        for number in sorted(bucket.padded):
            sizes = range(values[number] - 1, max(values[number] - 65, 0), -1)
            smaller = ((*values[:number], size, *values[number + 1 :]) for size in sizes)
            values = next((each for each in smaller if self._ladder.allows(each) and padding.serves(each)), values)
        return values

    def _candidates(self, values: Values, padded: frozenset[int]) -> Iterator[Bucket]:
        most = tuple(top if number in padded else values[number] for number, top in enumerate(self.branch.traced))
        if self._ladder.allows(most):
            yield from [Bucket(most, padded)] if values == most else self._menu(most, padded)
        yield self._ladder.rounded(values, padded, 1)

    def _cover(self, most: Values, padded: frozenset[int]) -> list[Bucket]:
        buckets = [*covering(self._ladder, most, padded, _SMALLER_BUCKETS), Bucket(most, padded)]
        return sorted(buckets, key=lambda each: self._ladder.cost_us(each.values))

    def _pad(self, bucket: Bucket) -> Padding:
        self.branch.at(bucket.values)  # Validates the numbers that kernels will be made from.
        return Padding(self._lowered, self.branch.symbols, bucket, self._ladder, self._device_type)


class PaddingError(Exception):
    """A bucket's plan is wrong. ATen would be given the same padded graph, and so is no way out."""

    def __init__(self, fallback: Fallback) -> None:
        self.fallback = fallback


class BucketRunner(CheckedRunner):
    """It is checked against the graph at a call's true sizes, so the check covers the padding too."""

    def __init__(
        self,
        buckets: Buckets,
        bucket: Bucket,
        stored: Sequence[Tensor | None],
        checksum: str,
        device: torch.device,
        settings: Settings,
        folder: ConstantFolder,
    ) -> None:
        self._branch, self._padding = buckets.branch, buckets.padding(bucket)
        super().__init__(self._branch.at(buckets.below(bucket)), stored, checksum, device, settings, folder)

    def _graph_for(self, given: list[Tensor]) -> Graph:
        return self._branch.at(self._branch.domain.values_of(tuple(each.shape for each in given))).graph

    def _check_types(self, inputs: list[Tensor]) -> None:
        padding, count = self._padding, len(self._branch.symbols.types)
        graph, numbers = padding.captured.graph, padding.cut(padding.symbols.read(inputs)).numbers
        check_types(graph, [*padding.filled(inputs[:count]), *inputs[count:], *(n.to(self._device) for n in numbers)])

    def _new_runner(self, inputs: list[Tensor], settings: Settings) -> FileRunner:
        return FileRunner(self._branch.contents, inputs, settings, self._padding, self._folder)

    def _fall_back(self, inputs: list[Tensor], fallback: Fallback) -> NoReturn:
        raise PaddingError(fallback)
