"""A bucket's program. The copies that every call makes anyway pad its inputs and cut its outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiler.capture.fx_import import Captured
from compiler.engine.inputs import default_modes
from compiler.engine.padded_graph import Cut, Padding
from compiler.engine.program import Program, result_of
from compiler.engine.settings import Settings
from compiler.fusion.scatters import State
from compiler.ir.graph import TensorType
from compiler.ir.layout import allocate
from compiler.ir.sizes import Point
from compiler.ir.symbols import box
from compiler.runtime.copying import copy_all
from compiler.runtime.cuda_graph import CudaGraph, is_capturing
from compiler.runtime.pad_in import PadIn


def corner(padded: Tensor, shape: Sequence[int]) -> Tensor:
    """The true elements."""
    return padded.as_strided(shape, padded.stride())


class BucketProgram(Program):
    """What inference and training share: static inputs at the bucket's sizes, with a call's values in their corners."""

    _was_captured = False

    def _state(self) -> State:
        return {}  # Its outputs are cut to a call's sizes on their way back.

    def _with_numbers(self, padding: Padding, tensors: Sequence[Tensor]) -> Captured:
        """The graph to compile, with these tensors' sizes for its last inputs."""
        self.padding, self._symbols = padding, padding.symbols
        self._loaded = padding.cut(padding.symbols.read(tensors))
        """The cut of the call whose arguments are in the static inputs."""
        captured, count = padding.captured, len(padding.captured.graph.inputs)
        self._numbers = range(count - len(self._loaded.numbers), count)
        return replace(captured, constants=(*captured.constants, *self._loaded.numbers))

    def example(self) -> list[Tensor]:
        with self._lock:
            tensors, point = super().example(), Point(self._loaded.values)
        with default_modes(self._torch_device):
            for place, wanted in enumerate(map(point, self._symbols.types)):
                if not isinstance(wanted, TensorType):
                    tensors[place] = box(wanted)
                elif place in self.inputs.arguments:
                    whole = tensors[place].new_empty(wanted.extent)  # Its own strides are among the symbols' values.
                    tensors[place] = _write(whole.as_strided(wanted.shape, wanted.strides), tensors[place])
        return tensors

    def _pad_in(self, tensors: Sequence[Tensor], is_captured: bool) -> Cut:
        static, count = self.inputs.tensors, len(tensors)
        cut = self.padding.cut(self._symbols.read(tensors))
        copied = [place for place in self.inputs.copied if place < count]
        for place in copied:
            if (known := cut.corners.get(place)) is None or known[0] is not static[place]:
                with torch.inference_mode(False):
                    cut.corners[place] = static[place], corner(static[place], tensors[place].shape)
        copy_all([cut.corners[place][1] for place in copied], [tensors[place] for place in copied])
        self._load(cut, is_captured)
        return cut

    def _load(self, cut: Cut, is_captured: bool) -> None:
        """A CUDA graph of the user's cannot read the host's memory, and may overwrite the numbers at any time."""
        self._was_captured |= is_captured
        if cut is not self._loaded or self._was_captured:
            self._loaded = cut
            for place, numbers in zip(self._numbers, cut.numbers, strict=True):
                if not is_captured:
                    self.inputs.tensors[place].copy_(numbers, non_blocking=True)
                    continue
                for target, number in zip(self.inputs.tensors[place], numbers.tolist(), strict=True):
                    target.fill_(number)


class PaddedProgram(BucketProgram):
    def __init__(self, padding: Padding, tensors: Sequence[Tensor], settings: Settings) -> None:
        with default_modes(tensors[0].device):
            super().__init__(self._with_numbers(padding, tensors), padding.filled(tensors), settings)
        static, self._arguments = self.inputs.tensors, list(self.inputs.arguments)
        self._places = [place for place in self._arguments if place < len(tensors)]
        sources, targets = ([each[place] for place in self._places] for each in (tensors, static))
        vectors, self._kernel = [static[place] for place in self._numbers], None
        if self.machine.device.is_gpu and not self.machine.interprets and PadIn.suits(sources, targets, vectors):
            self._kernel = PadIn(targets, vectors, self.machine)

    def _pad_in(self, tensors: Sequence[Tensor], is_captured: bool) -> Cut:
        if self._kernel is None or self.inputs.copied != self._arguments:  # Some weights are copied in too.
            return super()._pad_in(tensors, is_captured)
        cut = self._loaded = self.padding.cut(self._symbols.read(tensors))
        self._was_captured |= is_captured
        self._kernel([tensors[place] for place in self._places], cut.bits)
        return cut

    def _launch(self, tensors: Sequence[Tensor], graph: CudaGraph | None) -> list[Any]:
        cut = self._pad_in(tensors, graph is None and is_capturing())
        padded = graph.replay() if graph else self.executable.run(self.inputs.tensors)
        outputs = [corner(each, wanted.shape) for each, wanted in zip(padded, cut.outputs, strict=True)]
        for number in self._returned:
            outputs[number] = allocate(cut.outputs[number], self._torch_device).copy_(outputs[number])
        if mutations := self._captured.mutations:
            copy_all([tensors[place] for place, _ in mutations], [outputs[number] for _, number in mutations])
        return [result_of(result, tensors, outputs) for result in cut.results]


def _write(target: Tensor, padded: Tensor) -> Tensor:
    """Along a broadcast dimension, only the first element can be written."""
    shape = [size if stride else 1 for size, stride in zip(target.shape, target.stride(), strict=True)]
    corner(target, shape).copy_(corner(padded, shape))
    return target
