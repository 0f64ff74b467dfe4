"""A graph with symbolic sizes, and a checked runner for each of its buckets."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor, fx

from compiler.capture.fx_graphs import without_grad_switches
from compiler.capture.symbolic import guards_of, lower_symbolic, lower_symbolic_with_backward, symbols_of, with_boxes
from compiler.capture.symbols_private import Translator
from compiler.engine.buckets import Bucket, Ladder
from compiler.engine.graph_runner import GraphRunner
from compiler.engine.padded_graph import Padding
from compiler.engine.padded_program import PaddedProgram
from compiler.engine.padded_training import PaddedTrainingProgram
from compiler.engine.program import Program
from compiler.engine.settings import Settings
from compiler.ir.device import main_device
from compiler.ir.sizes import symbols_in
from compiler.ir.symbols import Values, box
from compiler.padding.padder import NoRule
from compiler.runtime.constant_folding import ConstantFolder
from compiler.support.draw_patterns import patterned_draws


class SizedGraph:
    """Traced to ATen ops once, for all sizes. Making one may raise an `UnsupportedGraphError`."""

    def __init__(
        self, graph: fx.GraphModule, inputs: Sequence[Tensor | int], weights: Sequence[int], trains: bool
    ) -> None:
        self.symbols = symbols_of(graph, translate := Translator())
        self.guards, self.graph = guards_of(graph, translate), with_boxes(graph)
        tensors = self.boxed(inputs)
        types, boxes = self.symbols.types, self.symbols.boxes
        self.weights = [place for place in weights if place not in boxes and not symbols_in(types[place])]
        trains = trains and any(each.requires_grad for each in tensors)
        joint = lower_symbolic_with_backward(self.graph, self.symbols, tensors, self.weights) if trains else None
        self.symbolic = joint or lower_symbolic(self.graph, self.symbols, tensors, self.weights)
        self.trains = joint is not None
        self.device = main_device(tensors)
        self.ladder = Ladder(self.symbolic.captured.graph, self.symbolic.conditions, self.device.type)
        self.exact: dict[int, str] = {}
        """The symbols that cannot be padded, each with the op that is the reason."""
        self.folder: ConstantFolder | None = None
        """Shared by the buckets, which so have one copy of repacked weights."""

    def boxed(self, inputs: Sequence[Tensor | int]) -> list[Tensor]:
        tensors: list[Tensor] = list(inputs)  # type: ignore[arg-type]
        for place in self.symbols.boxes:
            if not isinstance(number := inputs[place], Tensor):
                tensors[place] = box(number)
        return tensors

    def padding(self, bucket: Bucket, call: Values | None = None) -> Padding | None:
        """None if it has just turned out that one of the bucket's symbols cannot be padded."""
        try:
            return Padding(self.symbolic, self.symbols, bucket, self.ladder, self.device.type, call)
        except NoRule as refusal:
            self.exact = self.exact | dict.fromkeys(refusal.symbols or bucket.padded, refusal.op)
        return None


class PaddedRunner(GraphRunner):
    """It is checked against the graph on a call's true sizes, so the check covers the padding too."""

    def __init__(self, sized: SizedGraph, padding: Padding, tensors: Sequence[Tensor], settings: Settings) -> None:
        self._sized, self.padding = sized, padding
        super().__init__(sized.graph, tensors, sized.weights, settings, sized.trains)

    @contextlib.contextmanager
    def _declining(self) -> Iterator[None]:
        """Every check runs within this. In a pattern, eager draws the numbers that the plan does for true elements."""
        with super()._declining(), patterned_draws():
            yield

    def _capture(self, tensors: Sequence[Tensor]) -> Program:
        sized = self._sized
        if joint := sized.symbolic.training:
            training = PaddedTrainingProgram(joint, self.padding, tensors, self.settings)
            return self._as_autograd_op(training, sized.symbolic.mutated, tensors)
        self._differentiated, self.graph = [], without_grad_switches(self.graph)
        self.written, self._run = sized.symbolic.mutated, sized.symbolic.call
        program = PaddedProgram(self.padding, tensors, self.settings)
        program.inputs.folder = sized.folder = sized.folder or program.inputs.folder
        return program
