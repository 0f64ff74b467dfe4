"""A symbolic graph at a bucket's sizes, and how its outputs are cut to a call's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from compiler.capture.fx_import import Captured, Result
from compiler.engine.buckets import Bucket, Ladder
from compiler.ir.graph import TensorType
from compiler.ir.layout import densified
from compiler.ir.sizes import Point, checker, evaluator, symbols_in
from compiler.ir.symbols import Symbols, Values, box
from compiler.padding.backward_attention import FORWARD
from compiler.padding.graph import pad

NOT_PADDED = "{} cannot be padded, so each size that it sees gets a plan of its own."
_REMEMBERED_CUTS = 2048


@dataclass(frozen=True)
class Cut:
    """What a bucket's plan needs for one call's sizes."""

    values: Values
    numbers: list[Tensor]
    """For the graph's last inputs, on the host."""
    outputs: list[TensorType]
    results: list[Any]
    corners: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """By an input's position: its static tensor, and the view of that which a call's values go to."""

    @functools.cached_property
    def bits(self) -> list[list[int]]:
        return [each.view(torch.int64).tolist() for each in self.numbers]


class Lowered(Protocol):
    """A `SymbolicGraph`, or a saved model's graph."""

    @property
    def captured(self) -> Captured: ...
    @property
    def training(self) -> Any: ...


class Padding:
    """A symbolic graph at a bucket's sizes. Making one may raise `NoRule`."""

    def __init__(
        self,
        lowered: Lowered,
        symbols: Symbols,
        bucket: Bucket,
        ladder: Ladder,
        device: str,
        call: Values | None = None,
    ) -> None:
        """`call` has sizes that it is to serve."""
        symbolic, training = lowered.captured, lowered.training
        self.symbols, self.bucket, self._ladder = symbols, bucket, ladder
        probes = [*ladder.below(bucket), *([Point(call)] if call and bucket.holds(call, ladder.sizes) else [])]
        self._padded = pad(symbolic.graph, Point(bucket.values), bucket.padded, device, probes)
        self.graph, self._symbolic, self._device = self._padded.graph, symbolic, device
        self._satisfies = checker(self._padded.conditions)
        self.needs_tracing = any(node.op == FORWARD for node in self.graph.nodes)
        """Whether `captured` does. A tracer patches what guards look at, so it must not run in the background."""
        outputs = [node.type for node in symbolic.graph.outputs]
        results = training.results if training else symbolic.results
        self.cut = functools.lru_cache(_REMEMBERED_CUTS)(_Cutter(outputs, results, self._padded.numbers))

    @functools.cached_property
    def captured(self) -> Captured:
        """May raise an `UnsupportedGraphError`."""
        if not self.needs_tracing:
            return replace(self._symbolic, graph=self.graph)
        from compiler.capture.library_attention import with_library_attention  # A loaded model is spared Dynamo.

        return replace(self._symbolic, graph=with_library_attention(self.graph, self._device))

    def serves(self, values: Values) -> bool:
        """For sizes that the symbolic graph allows."""
        return self.bucket.holds(values, self._ladder.sizes) and self._satisfies(values)

    def filled(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A call's tensors at the bucket's sizes. Their values repeat, so that kernels are checked on real ones."""
        grown = list(tensors)
        for place, node in enumerate(self.graph.inputs[: len(tensors)]):
            for axis, size in enumerate(node.shape):
                if size != (own := grown[place].size(axis)):
                    grown[place] = (
                        grown[place].detach().index_select(axis, torch.arange(size, device=grown[place].device) % own)
                    )
        return grown


class _Cutter:
    """Makes the `Cut` for a call's sizes. It has to be quick, since every call of new sizes waits for it."""

    def __init__(self, outputs: Sequence[TensorType], results: Sequence[Any], numbers: Sequence[Any]) -> None:
        self._outputs, self._results = outputs, results
        # Some outputs have one layout at all sizes, such as the gradients of hundreds of weights.
        self._fixed = [
            None if symbols_in([each.shape, each.strides]) else _dense(each, each.shape, each.strides)
            for each in outputs
        ]
        layouts = [
            () if fixed else (each.shape, each.strides) for each, fixed in zip(outputs, self._fixed, strict=True)
        ]
        self._evaluate = evaluator(
            [numbers, layouts, [each.view if type(each) is Result else each for each in results]]
        )

    def __call__(self, values: Values) -> Cut:
        numbers, layouts, parts = self._evaluate(values)
        outputs = zip(self._outputs, self._fixed, layouts, strict=True)
        return Cut(
            values,
            [box(list(each)) for each in numbers],
            [fixed or _dense(each, *layout) for each, fixed, layout in outputs],
            [
                _with_view(each, part) if type(each) is Result else part
                for each, part in zip(self._results, parts, strict=True)
            ],
        )


def _dense(tensor: TensorType, shape: tuple[int, ...], strides: tuple[int, ...]) -> TensorType:
    return TensorType(shape, densified(shape, strides), tensor.dtype, tensor.device)


def _with_view(result: Result, view: Any) -> Result:
    return result if view is None else replace(result, view=view)
