"""A graph's forward and backward pass, which share one set of buffers however many calls await their backward."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from compiler.capture.joint import TrainingGraph
from compiler.engine.passes import Passes
from compiler.engine.program import Program
from compiler.engine.settings import Settings
from compiler.fusion.scatters import State
from compiler.ir.device import main_device
from compiler.ir.layout import allocate
from compiler.runtime.copying import clone_all, copy_all
from compiler.verify.baseline import fill_with_noise


@dataclass(eq=False)
class Activations:
    """What one call's backward pass needs. It stays where the forward pass wrote it until another call needs that."""

    passes: Passes
    arguments: list[Tensor]
    """The program's copies of the inputs that the backward pass reads."""
    weights: list[int]
    """The inputs that it reads in place."""
    held: list[object]
    """Their memory, which `p.data = other` would otherwise free."""
    cut: Any
    """In a bucket, the call's own sizes."""
    set_aside: list[Tensor] | None = None

    @property
    def places(self) -> list[Tensor]:
        return [*self.arguments, *self.passes.saved]


class TrainingProgram(Program):
    def __init__(self, graph: TrainingGraph, tensors: Sequence[Tensor], settings: Settings) -> None:
        self.joint = graph
        self._resident: weakref.ref[Activations] | None = None
        self._present = (1 << len(graph.differentiable)) - 1
        """The results that had a gradient in the last backward pass."""
        device = main_device(tensors)
        nodes = graph.captured.graph.inputs[len(tensors) :][: len(graph.differentiable)]
        tangents = [fill_with_noise(allocate(node.type, device)) for node in nodes]
        super().__init__(graph.captured, [*tensors, *tangents], replace(settings, freeze=False))
        self._count = len(tensors)

    def _state(self) -> State:
        return {}  # The backward pass may read the old values.

    def refresh(self, tensors: Sequence[Tensor]) -> None:
        """Every call reads the weights as they are."""

    def results_for(self, tensors: Sequence[Tensor]) -> list[Any]:
        """How to make a call's results from what `forward` returns."""
        return self.joint.results

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Activations]:
        with self._running():
            self._make_room()
            self.inputs.follow(tensors)
            passes, static, copied = self.executable.passes(), self.inputs.tensors, self.inputs.copied
            cut = self._copy_in(tensors)
            outputs = self._true_parts(passes.forward(), cut)
            # Through `data`: eager's batch norm updates its statistics unseen, even while a backward pass holds them.
            targets = [tensors[place].data for place, _ in self._captured.mutations]
            copy_all(targets, [outputs[number] for _, number in self._captured.mutations])
            read = passes.plans.read
            weights = list(read.intersection(self.inputs.weights).difference(copied))
            held = self.inputs.storages()
            activations = Activations(passes, [static[place] for place in self._kept(read)], weights, held, cut)
            self._resident = weakref.ref(activations)
            return self._copy_out(outputs, self.joint.outputs, cut), activations

    def backward(self, activations: Activations, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """A gradient for each input. As in eager, it is None unless a result that has one depends on that input."""
        with self._running():
            if activations.set_aside is not None:
                self._make_room()
                self._restore(activations, activations.set_aside)
                activations.set_aside, self._resident = None, weakref.ref(activations)
            self._take_tangents(tangents)
            outputs = self._true_parts(activations.passes.backward(), activations.cut)
            wanted = {
                place: number for place, (number, sources) in self.joint.gradients.items() if sources & self._present
            }
            found = dict(zip(wanted, self._copy_out(outputs, wanted.values(), activations.cut), strict=True))
        return [found.get(place) for place in range(self._count)]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with self._lock, torch.cuda.device(self._torch_device.index if self._torch_device.type == "cuda" else -1):
            if self._torch_device.type == "cuda":
                self._workspace.follow_last_stream(self._torch_device)
            yield

    def _copy_in(self, tensors: Sequence[Tensor]) -> Any:
        static, copied = self.inputs.tensors, self.inputs.copied
        copy_all([static[place] for place in copied], [tensors[place] for place in copied])

    def _true_parts(self, outputs: dict[int, Tensor], cut: Any) -> dict[int, Tensor]:
        return outputs

    def _copy_out(self, outputs: dict[int, Tensor], numbers: Iterable[int], cut: Any) -> list[Tensor]:
        return clone_all([outputs[number] for number in numbers])

    def _write(self, static: Tensor, tangent: Tensor) -> None:
        static.copy_(tangent)

    def _restore(self, activations: Activations, set_aside: list[Tensor]) -> None:
        copy_all(activations.places, set_aside)

    def _kept(self, read: set[int]) -> list[int]:
        """The copied inputs that go aside with a call's activations."""
        return [place for place in self.inputs.copied if place in read]

    def _make_room(self) -> None:
        if self._resident and (waiting := self._resident()):
            waiting.set_aside = clone_all(waiting.places)
        self._resident = None

    def _take_tangents(self, tangents: Sequence[Tensor | None]) -> None:
        present, static = 0, self.inputs.tensors
        for place, tangent in enumerate(tangents):
            if tangent is not None:
                self._write(static[self._count + place], tangent)
                present |= 1 << place
            elif self._present >> place & 1:
                static[self._count + place].zero_()
        if present != self._present:
            for flag, results in zip(reversed(static), reversed(self.joint.gates), strict=False):
                flag.fill_(bool(results & present))
        self._present = present
