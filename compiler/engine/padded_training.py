"""A bucket's two passes. Incoming gradients are padded like inputs, and outgoing ones are cut like results."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from compiler.capture.joint import TrainingGraph, with_gates
from compiler.engine.inputs import default_modes
from compiler.engine.padded_graph import Cut, Padding
from compiler.engine.padded_program import BucketProgram, corner
from compiler.engine.settings import Settings
from compiler.engine.training_program import Activations, TrainingProgram
from compiler.ir.layout import allocate, same_layout
from compiler.ir.sizes import symbols_in
from compiler.runtime.cuda_graph import is_capturing
from compiler.runtime.runner import Buffers


class PaddedTrainingProgram(BucketProgram, TrainingProgram):
    draws_as_eager = False

    def __init__(self, joint: TrainingGraph, padding: Padding, tensors: Sequence[Tensor], settings: Settings) -> None:
        """`joint` is the symbolic graph."""
        with default_modes(tensors[0].device):
            padded = with_gates(replace(joint, captured=self._with_numbers(padding, tensors)), tensors)
            super().__init__(padded, padding.filled(tensors), settings)
        outputs = zip(joint.captured.graph.outputs, padded.captured.graph.outputs, self._loaded.outputs, strict=True)
        self._to_cut = {
            number
            for number, (symbolic, static, wanted) in enumerate(outputs)
            if symbols_in([symbolic.shape, symbolic.type.strides])
            or not same_layout(wanted.shape, wanted.strides, static.type.strides)
        }
        """The other outputs, most of them gradients of weights, are copied in a few launches."""

    def results_for(self, tensors: Sequence[Tensor]) -> list[Any]:
        return self.padding.cut(self._symbols.read(tensors)).results

    def _copy_in(self, tensors: Sequence[Tensor]) -> Cut:
        return self._pad_in(tensors, is_capturing())

    def _true_parts(self, outputs: dict[int, Tensor], cut: Cut) -> dict[int, Tensor]:
        padded = self._to_cut.intersection(outputs)
        return outputs | {number: corner(outputs[number], cut.outputs[number].shape) for number in padded}

    def _copy_out(self, outputs: dict[int, Tensor], numbers: Iterable[int], cut: Cut) -> list[Tensor]:
        numbers = list(numbers)
        whole = iter(super()._copy_out(outputs, [number for number in numbers if number not in self._to_cut], cut))
        return [
            allocate(cut.outputs[number], self._torch_device).copy_(outputs[number])
            if number in self._to_cut
            else next(whole)
            for number in numbers
        ]

    def _write(self, static: Tensor, tangent: Tensor) -> None:
        corner(static, tangent.shape).copy_(tangent)

    def _restore(self, activations: Activations, set_aside: Buffers) -> None:
        super()._restore(activations, set_aside)
        self._loaded = activations.cut
