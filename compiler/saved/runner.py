"""A file's graph as a program, for a load and for the trial before a save."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from compiler.capture.fx_import import Captured, Result
from compiler.engine.padded_graph import Padding
from compiler.engine.padded_program import PaddedProgram
from compiler.engine.pipeline import compile_program
from compiler.engine.program import Program
from compiler.engine.settings import Settings
from compiler.ir.layout import conform, overlap
from compiler.ir.sizes import Point
from compiler.runtime.constant_folding import ConstantFolder
from compiler.saved.contents import Contents, Tuning
from compiler.support.draws import private_draws
from compiler.support.errors import UsageError
from compiler.verify import verified_cache


def captured_of(contents: Contents, constants: Sequence[Tensor]) -> Captured:
    """The graph's own outputs follow the results, so that they can be checked."""
    results = (*contents.results, *(Result(output, False, None) for output in _plain_outputs(contents)))
    return Captured(contents.graph, tuple(constants), results, contents.mutations)


def _plain_outputs(contents: Contents) -> list[int]:
    written = {output for _, output in contents.mutations}
    return [output for output in range(len(contents.graph.outputs)) if output not in written]


class FileRunner:
    """From the arguments' tensors to the results'. `tensors` has one for each of the graph's inputs."""

    def __init__(
        self,
        contents: Contents,
        tensors: Sequence[Tensor],
        settings: Settings,
        padding: Padding | None = None,
        folder: ConstantFolder | None = None,
    ) -> None:
        """With a `padding` of `captured_of(contents)`, it serves a bucket. A `folder` shares folded weights."""
        graph, self._contents, self._padding = contents.graph, contents, padding
        self._first = len(contents.places("weight", "state"))
        count = self._first + len(contents.places("argument"))
        self._plain = _plain_outputs(contents)
        if padding:
            program: Program = PaddedProgram(padding, tensors[:count], settings)
        else:
            program = Program(captured_of(contents, tensors[count:]), tensors[:count], settings)
        program.inputs.folder = folder or program.inputs.folder
        self.program = compile_program(program)
        self._weights = tensors[: self._first]
        self._written = [place - self._first for place, _ in contents.mutations if place >= self._first]
        viewed = {each.source for each in contents.results if each.of_input and each.view}
        self._viewed = {
            place - self._first: graph.inputs[place].type.strides for place in viewed if place >= self._first
        }
        self._state = [tensors[place] for place in contents.places("state")]

    def __call__(self, given: list[Tensor]) -> list[Tensor]:
        if self._written or self._state:
            self._refuse_overlap(given)
        # A result that is a view of an argument was measured out in the saved layout.
        laid_out = given.copy()
        for place, strides in self._viewed.items():
            if self._padding:
                strides = Point(self._padding.symbols.read([*self._weights, *given]))(strides)
            laid_out[place] = conform(given[place], strides)
        results = self._run(laid_out)
        for place in self._written:
            if laid_out[place] is not given[place]:
                given[place].copy_(laid_out[place])
        return results[: len(self._contents.results)]

    def outputs_on(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The graph's outputs for the tensors that it was made with, which stay as they were."""
        contents = self._contents
        before = {place: tensors[place].clone() for place, _ in contents.mutations}
        try:
            with private_draws():
                results = self._run([tensors[place] for place in contents.places("argument")])
            outputs = dict(zip(self._plain, results[len(contents.results) :], strict=True))
            outputs |= {output: tensors[place].clone() for place, output in contents.mutations}
        finally:
            for place, tensor in before.items():
                tensors[place].copy_(tensor)
        return [outputs[output] for output in sorted(outputs)]

    def remember_as_verified(self, checksum: str, device: torch.device, executor: str) -> None:
        """Not after a failure, which would keep a kernel in ATen for good, and with no word of why."""
        executable = self.program.executable
        if not any(fallback.kind == "failed" for fallback in executable.fallbacks):
            tuning = Tuning.of(executable, self.program.device)
            verified_cache.record(verified_cache.file_key(checksum, device, executor), tuning.to_json())

    def _run(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        return self.program.run_unchecked([*self._weights, *arguments])

    def _refuse_overlap(self, given: list[Tensor]) -> None:
        pairs = [(given[one], given[other]) for one in self._written for other in range(len(given)) if one != other]
        if any(itertools.starmap(overlap, [*pairs, *itertools.product(self._state, given)])):
            raise UsageError("This model writes to a tensor that overlaps one of its arguments. Pass a clone of it.")
