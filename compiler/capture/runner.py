"""One captured graph, compiled when it first meets real tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from compiler.capture.autocast import NO_AUTOCAST, autocasting
from compiler.capture.fx_import import import_fx
from compiler.capture.lowering import lower, lower_with_backward
from compiler.capture.places import first_line
from compiler.errors import KernelError, NbtuneError, UnsupportedGraphError, summarize
from compiler.layout import overlap
from compiler.program import Program
from compiler.settings import Fallback, Settings
from compiler.tensors import storage_address
from compiler.torch_private import enables_gradients, final_grad_mode
from compiler.tracing_private import Joint
from compiler.training.function import Differentiable

Run = Callable[[Sequence[Tensor]], Sequence[Any]]

SHORT_OF_MEMORY = "There was not enough free memory to compile it. Free some, or use a smaller batch."


@dataclass
class Record:
    """What the graphs of one input shape have to tell."""

    settings: Settings
    fallbacks: list[Fallback] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    ran: list[Program] | None = None
    """While this is a list, each program that runs is added to it."""

    def add_fallback(self, fallback: Fallback) -> None:
        if fallback not in self.fallbacks:
            self.fallbacks.append(fallback)

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


class GraphRunner:
    """Takes one tensor for each placeholder. `weights` are the positions of those that the model holds.

    If gradients are enabled at the first call, its backward pass is compiled too. Later calls must be like the first
    in that, and in which tensors need gradients, as Dynamo's guards make sure.
    """

    def __init__(self, graph: fx.GraphModule, weights: Sequence[int], record: Record) -> None:
        self.program: Program | None = None
        self._graph, self._weights, self._record = graph, weights, record
        self._run: Run = self._compile_and_run
        self._is_direct = False
        self._mutated: list[int] = []
        self._watched: list[int] = []
        """The inputs that could overlap one of `_mutated`."""

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        if self._mutated and _writes_show_through(tensors, self._mutated, self._watched):
            self._record.add_note("A call ran eagerly because it writes to a tensor that overlaps another input.")
            return self._graph(*tensors)
        outputs = self._run(tensors)
        if self._record.ran is not None and self.program is not None:
            self._record.ran.append(self.program)
        return outputs

    def bind(self, tensors: Sequence[Tensor]) -> Run:
        """Fix the weights, which come first. The result takes the other tensors."""
        weights = list(tensors[: len(self._weights)])
        if self.program is not None and self._is_direct:
            return self.program.bind(tensors)
        return lambda arguments: self([*weights, *arguments])

    def refresh(self) -> None:
        if self.program is not None:
            self.program.refresh()

    def _compile_and_run(self, tensors: Sequence[Tensor]) -> Sequence[Any]:
        try:
            self._compile(tensors)
        except Exception as error:
            self._give_up(error)
        if self._mutated and _writes_show_through(tensors, self._mutated, self._watched):
            return self._graph(*tensors)
        return self._run(tensors)

    def _compile(self, tensors: Sequence[Tensor]) -> None:
        with_gradients = torch.is_grad_enabled()
        if not with_gradients and any(map(enables_gradients, self._graph.graph.nodes)):
            raise UnsupportedGraphError("it turns gradients on")
        if with_gradients and (joint := self._joint(tensors)):
            differentiable = Differentiable(joint, self._weights, tensors, self._record.settings)
            self.program, self._mutated, self._run = differentiable.program, joint.mutated, differentiable
        else:
            self._compile_forward(tensors, with_gradients)
        if with_gradients and not final_grad_mode(self._graph.graph, True):
            self._run = _disabling_gradients(self._run)
        written = {storage_address(tensors[index]) for index in self._mutated}
        arguments = set(range(len(tensors))).difference(self._weights)
        self._watched = [i for i, tensor in enumerate(tensors) if i in arguments or storage_address(tensor) in written]

    def _joint(self, tensors: Sequence[Tensor]) -> Joint | None:
        needed = any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)
        return lower_with_backward(self._graph, tensors) if needed else None

    def _compile_forward(self, tensors: Sequence[Tensor], with_gradients: bool) -> None:
        # Buffers made in inference mode could not be written to outside it.
        with torch.inference_mode(False), torch.no_grad():
            lowered = lower(self._graph, tensors, lambda inputs: program(inputs))
            with autocasting(NO_AUTOCAST):
                program = Program(import_fx(lowered.graph, self._weights), list(tensors), self._record.settings)
        self.program, self._is_direct, self._mutated = program, lowered.is_direct, lowered.mutated
        self._run = program if lowered.is_direct else lambda tensors: lowered.call(*tensors)
        if with_gradients:
            self._run, self._is_direct = torch.no_grad()(self._run), False

    def _give_up(self, error: Exception) -> None:
        where = first_line(self._graph)
        if isinstance(error, torch.OutOfMemoryError):
            self._record.add_fallback(Fallback("unsupported", "graph", where, SHORT_OF_MEMORY))
        elif isinstance(error, UnsupportedGraphError):
            self._record.add_fallback(Fallback("unsupported", "graph", where, summarize(error)))
        elif not self._record.settings.strict:
            self._record.add_fallback(Fallback("failed", "graph", where, summarize(error)))
        elif isinstance(error, NbtuneError):
            raise error
        else:
            raise KernelError(f"The graph at {where} did not compile: {summarize(error)}") from error
        graph = self._graph
        self._run = lambda tensors: graph(*tensors)


def _disabling_gradients(run: Run) -> Run:
    """For a graph that ends within `no_grad()`."""

    def run_and_disable(tensors: Sequence[Tensor]) -> Sequence[Any]:
        outputs = run(tensors)
        torch.set_grad_enabled(False)
        return outputs

    return run_and_disable


def _writes_show_through(tensors: Sequence[Tensor], mutated: list[int], watched: list[int]) -> bool:
    if len({storage_address(tensors[index]) for index in watched}) == len(watched):
        return False
    return any(overlap(tensors[one], tensors[other]) for one in mutated for other in watched if one != other)
