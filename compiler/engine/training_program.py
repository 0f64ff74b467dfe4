"""A graph's forward and backward pass. Any number of calls may await their backward."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from compiler.capture.joint import TrainingGraph, with_narrow_gradients
from compiler.engine.passes import Passes
from compiler.engine.program import Program
from compiler.engine.settings import Settings
from compiler.fusion.scatters import State
from compiler.ir.device import main_device
from compiler.ir.layout import allocate
from compiler.runtime.copying import clone_all, copy_all
from compiler.runtime.cuda_graph import CudaGraph, Workspace, is_capturing
from compiler.runtime.lanes import Lane
from compiler.runtime.runner import Buffers
from compiler.support.torch_private import copy_each
from compiler.verify.baseline import fill_with_noise

Gradients = dict[int, Tensor]
"""By their inputs' positions."""

_STEP = object()
_FREED = "A weight that the backward pass reads has no memory. Its storage was freed after the forward pass."


@dataclass(eq=False)
class Activations:
    """What one call's backward pass needs. For as long as it lives, no other call uses its CUDA graphs' workspace."""

    passes: Passes
    is_recorded: bool
    """Whether its forward pass was a CUDA graph."""
    arguments: Buffers
    """The program's copies of the inputs. They are set aside when another call needs their places."""
    weights: Buffers
    """The other inputs, on the storage that they had, which `p.data = other` would otherwise free."""
    addresses: list[int]
    cut: Any
    """In a bucket, the call's own sizes."""
    saved: Buffers = field(default_factory=dict)
    known: Gradients = field(default_factory=dict)
    """The gradients that the forward pass already gives, since they depend on no result's gradient."""
    set_aside: Buffers | None = None


@dataclass(frozen=True)
class Epilogue:
    """What follows the backward pass within a step's CUDA graph."""

    key: Hashable
    """The graph is valid for as long as this is equal."""
    places: Sequence[int]
    """The inputs whose gradients it reads."""
    bind: Callable[[Sequence[Tensor]], None]
    """Is told those gradients before each launch or replay."""
    launch: Callable[[], list[Tensor]]


class TrainingProgram(Program):
    draws_as_eager = True
    """Whether its graph, on torch's kernels, draws the same numbers from the same state."""

    def __init__(self, graph: TrainingGraph, tensors: Sequence[Tensor], settings: Settings) -> None:
        self._wide = [node.type for node in graph.captured.graph.outputs]
        self.joint = graph = with_narrow_gradients(graph) if settings.is_step else graph
        self._resident: weakref.ref[Activations] | None = None
        self._targets: tuple[object, Buffers] = None, {}
        """An `Inputs.key`, and the weights bound under it that a call writes to."""
        self._loaded_pass: object = None
        """The backward pass whose arguments and incoming gradients are in the static inputs."""
        self._present = (1 << len(graph.differentiable)) - 1
        """A bit for each result that had a gradient in the last backward pass."""
        self._input_of = {number: place for place, (number, _) in graph.gradients.items()}
        device = main_device(tensors)
        nodes = graph.captured.graph.inputs[len(tensors) :][: len(graph.differentiable)]
        tangents = [fill_with_noise(allocate(node.type, device)) for node in nodes]
        super().__init__(graph.captured, [*tensors, *tangents], replace(settings, freeze=False))
        self.count = len(tensors)

    def _state(self) -> State:
        return {}  # The backward pass may read the old values.

    def refresh(self, tensors: Sequence[Tensor]) -> None:
        """Every call reads the weights as they are."""

    def results_for(self, tensors: Sequence[Tensor]) -> list[Any]:
        """How to make a call's results from what `forward` returns."""
        return self.joint.results

    def forward(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Activations]:
        inputs = self.inputs
        with self._running():
            self._make_room()
            inputs.follow(tensors)
            passes, cut = self.executable.passes(), self._copy_in(tensors)
            arguments = {place: inputs.tensors[place] for place in inputs.copied}
            weights = {place: tensors[place].detach() for place in inputs.weights if place not in arguments}
            addresses, is_recorded = list(map(Tensor.data_ptr, weights.values())), bool(passes.graphs)
            activations = Activations(passes, is_recorded and not is_capturing(), arguments, weights, addresses, cut)
            self._resident = weakref.ref(activations)
            if activations.is_recorded:
                cast(Lane, passes.graphs[0].workspace).user = self._resident
                self._follow_stream(passes.graphs[0].workspace)
            outputs = self._true_parts(passes.run(0, activations.saved, not activations.is_recorded), cut)
            self._write_back(tensors, outputs)
            self._draw_unread()
            activations.known = self._gradients_among(outputs, cut, -1)
            return self._copy_out(outputs, self.joint.outputs, cut), activations

    def inputs_by_segment(self, activations: Activations) -> list[list[int]]:
        """Those whose gradients each segment of the backward pass gives."""
        parts = activations.passes.plans.numbers
        places = [[self._input_of[number] for number in numbers if number in self._input_of] for numbers in parts]
        return [places[0] + places[1], *places[2:]]

    def backward(
        self, activations: Activations, tangents: Sequence[Tensor | None], is_last: bool
    ) -> Iterator[Gradients]:
        """Runs a segment at a time. As in eager, an input has no gradient unless a result that has one depends on it.

        Its CUDA graphs reuse the activations' memory and know the weights' addresses. So only the last pass over a
        call replays them, and only if no storage has been resized since, as FSDP does.
        """
        passes, weights, token = activations.passes, activations.weights, object()
        has_moved = activations.addresses != list(map(Tensor.data_ptr, weights.values()))
        if has_moved and any(not each.data_ptr() and each.numel() for each in weights.values()):
            raise RuntimeError(_FREED)
        directly = has_moved or not (activations.is_recorded and is_last) or is_capturing()
        carried = activations.saved | (weights if has_moved else {})
        if is_last:
            activations.saved = {}
        present = sum(1 << place for place, each in enumerate(tangents) if each is not None)
        known = {place: each for place, each in activations.known.items() if self.joint.gradients[place][1] & present}

        def segment(part: int) -> Gradients:
            with self._running():
                if self._loaded_pass is not token:
                    self._load_pass(activations, tangents)
                    self._loaded_pass = token
                outputs = self._true_parts(passes.run(part, carried, directly), activations.cut)
                early = {place: each.clone() for place, each in known.items() if part == 1}
                return self._gradients_among(outputs, activations.cut, present) | early

        # It keeps none of the gradients, or autograd would copy each before it makes it a `.grad`.
        return map(segment, range(1, len(passes.plans.plans)))

    def gradient_types(self) -> dict[int, tuple[torch.dtype, Sequence[int]]]:
        """The dtypes and strides that they have in the arena."""
        outputs = self.executable.plan.outputs
        return {
            place: (outputs[number][1].dtype, outputs[number][1].strides) for number, place in self._input_of.items()
        }

    def record_step(self, tensors: Sequence[Tensor], epilogue: Epilogue) -> None:
        """Makes sure of the CUDA graph that `step` replays, if there can be one."""
        with self._running():
            self.inputs.follow(tensors)
            self._step_graph(self.executable.passes(), epilogue)

    def step(
        self, tensors: Sequence[Tensor], epilogue: Epilogue, kept: Sequence[int]
    ) -> tuple[list[Tensor], Gradients, list[Tensor]]:
        """Both passes, from a lone loss, and the epilogue. Gives the outputs, the `kept` gradients, and its results."""
        with self._running():
            has_tangent = self._loaded_pass is _STEP
            self._make_room()
            passes, cut = self.executable.passes(), self._copy_in(tensors)
            if not has_tangent:
                self._load_tangents([torch.ones_like(self.inputs.tensors[self.count])])
            self._loaded_pass, count = _STEP, len(self._wide)
            if graph := self._step_graph(passes, epilogue):
                self._follow_stream(graph.workspace)
                if graph.outputs:
                    epilogue.bind([graph.outputs[self.joint.gradients[place][0]] for place in epilogue.places])
            results = graph.replay() if graph else self._finishing(epilogue)(passes.results())
            outputs = self._true_parts(dict(enumerate(results[:count])), cut)
            self._write_back(tensors, outputs)
            self._draw_unread()
            gradients = self._copy_out(outputs, [self.joint.gradients[place][0] for place in kept], cut)
            extras = [each.clone() for each in results[count:]]
            return self._copy_out(outputs, self.joint.outputs, cut), dict(zip(kept, gradients, strict=True)), extras

    def _step_graph(self, passes: Passes, epilogue: Epilogue) -> CudaGraph | None:
        if passes.graphs and not (passes.step and passes.step[0] == epilogue.key and passes.step[1].is_captured):
            passes.step = None
            passes.step = epilogue.key, passes.joined(self._finishing(epilogue), self.executable.draws)
        return passes.step[1] if passes.step else None

    def _finishing(self, epilogue: Epilogue) -> Callable[[Buffers], list[Tensor]]:
        numbers = [self.joint.gradients[place][0] for place in epilogue.places]

        def finish(results: Buffers) -> list[Tensor]:
            epilogue.bind([results[number] for number in numbers])
            return [*(results[number] for number in range(len(results))), *epilogue.launch()]

        return finish

    def _write_back(self, tensors: Sequence[Tensor], outputs: Buffers) -> None:
        mutations, inputs = self._captured.mutations, self.inputs
        if self._targets[0] is not inputs.key:
            # Through `data`: eager's batch norm updates its statistics unseen, even while a backward pass holds them.
            held = {place: inputs.tensors[place].data for place, _ in mutations if place not in inputs.copied}
            self._targets = inputs.key, held
        held = self._targets[1]
        targets = [held[place] if place in held else tensors[place].data for place, _ in mutations]
        copy_all(targets, [outputs[number] for _, number in mutations])

    def values_of(self, activations: Activations) -> Buffers:
        """The inputs as its forward pass found them. In a bucket they are padded."""
        with self._running():
            arguments = activations.set_aside or activations.arguments
            return activations.weights | dict(zip(arguments, clone_all(list(arguments.values())), strict=True))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with self._lock, torch.cuda.device(self._torch_device.index if self._torch_device.type == "cuda" else -1):
            self._follow_stream(self._workspace)
            with torch.no_grad():
                yield

    def _follow_stream(self, workspace: Workspace) -> None:
        if self._torch_device.type == "cuda":
            workspace.follow_last_stream(self._torch_device)

    def _gradients_among(self, outputs: dict[int, Tensor], cut: Any, present: int) -> Gradients:
        places = {number: self._input_of[number] for number in outputs if number in self._input_of}
        wanted = {place: number for number, place in places.items() if self.joint.gradients[place][1] & present}
        return dict(zip(wanted, self._copy_out(outputs, wanted.values(), cut), strict=True))

    def _copy_in(self, tensors: Sequence[Tensor]) -> Any:
        static, copied = self.inputs.tensors, self.inputs.copied
        copy_all([static[place] for place in copied], [tensors[place] for place in copied])

    def _true_parts(self, outputs: dict[int, Tensor], cut: Any) -> dict[int, Tensor]:
        return outputs

    def _copy_out(self, outputs: dict[int, Tensor], numbers: Iterable[int], cut: Any) -> list[Tensor]:
        numbers, device = list(numbers), self._torch_device
        narrow = [number for number in numbers if outputs[number].dtype != self._wide[number].dtype]
        widened = {number: allocate(self._wide[number], device) for number in narrow}
        if widened:
            copy_each(list(widened.values()), [outputs[number] for number in narrow])
        clones = iter(clone_all([outputs[number] for number in numbers if number not in widened]))
        return [widened[number] if number in widened else next(clones) for number in numbers]

    def _write(self, static: Tensor, tangent: Tensor) -> None:
        static.copy_(tangent)

    def _restore(self, activations: Activations, set_aside: Buffers) -> None:
        copy_all(list(activations.arguments.values()), list(set_aside.values()))

    def _make_room(self) -> None:
        if self._resident and (waiting := self._resident()):
            waiting.set_aside = dict(zip(waiting.arguments, clone_all(list(waiting.arguments.values())), strict=True))
        self._resident = self._loaded_pass = None

    def _load_pass(self, activations: Activations, tangents: Sequence[Tensor | None]) -> None:
        if activations.set_aside is not None:
            self._make_room()
            self._restore(activations, activations.set_aside)
            activations.set_aside, self._resident = None, weakref.ref(activations)
        self._load_tangents(tangents)

    def _load_tangents(self, tangents: Sequence[Tensor | None]) -> None:
        present, static = 0, self.inputs.tensors
        for place, tangent in enumerate(tangents):
            if tangent is not None:
                self._write(static[self.count + place], tangent)
                present |= 1 << place
            elif self._present >> place & 1:
                static[self.count + place].zero_()
        if present != self._present:
            for flag, results in zip(reversed(static), reversed(self.joint.gates), strict=False):
                flag.fill_(bool(results & present))
        self._present = present
