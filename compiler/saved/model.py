"""A file's graph as a module that can be called as the model was."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from compiler.capture.fx_import import Captured, Result
from compiler.errors import UsageError
from compiler.layout import conform, overlap
from compiler.program import Program
from compiler.runtime.checking import same_draws
from compiler.saved.arguments import Signature
from compiler.saved.contents import Contents
from compiler.saved.values import builder
from compiler.settings import Fallback, Settings


class Runner:
    """From the arguments' tensors to the results'. `tensors` has one for each of the graph's inputs."""

    def __init__(self, contents: Contents, tensors: Sequence[Tensor], settings: Settings) -> None:
        graph, self._contents = contents.graph, contents
        self._first = len(contents.places("weight", "state"))
        count = self._first + len(contents.places("argument"))
        # The graph's own outputs follow the results, so that they can be checked.
        written = {output for _, output in contents.mutations}
        self._plain = [output for output in range(len(graph.outputs)) if output not in written]
        results = (*contents.results, *(Result(output, False, None) for output in self._plain))
        captured = Captured(graph, tuple(tensors[count:]), results, contents.mutations)
        self.program = Program(captured, tensors[:count], settings)
        self._run = self.program.bind(tensors[:count])
        self.program.record(self.program.executable)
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
            laid_out[place] = conform(given[place], strides)
        results = self._run(laid_out)
        for place in self._written:
            if laid_out[place] is not given[place]:
                given[place].copy_(laid_out[place])
        return results[: len(self._contents.results)]

    def outputs_on(self, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        """The graph's outputs for the tensors that it was made with, which stay as they were."""
        contents = self._contents
        before = {place: tensors[place].clone() for place, _ in contents.mutations}
        with same_draws(device):
            results = self._run([tensors[place] for place in contents.places("argument")])
        outputs = dict(zip(self._plain, results[len(contents.results) :], strict=True))
        for place, output in contents.mutations:
            outputs[output] = tensors[place].clone()
            tensors[place].copy_(before[place])
        return [outputs[output] for output in sorted(outputs)]

    def _refuse_overlap(self, given: list[Tensor]) -> None:
        pairs = [(given[one], given[other]) for one in self._written for other in range(len(given)) if one != other]
        if any(itertools.starmap(overlap, [*pairs, *itertools.product(self._state, given)])):
            raise UsageError("This model writes to a tensor that overlaps one of its arguments. Pass a clone of it.")


@dataclass
class LoadReport:
    """What a load did, and what runs in a call."""

    model: str
    device: str
    triton_kernels: int
    library_calls: int
    config_match: str
    checked: bool
    """Whether this load checked the kernels. If not, an earlier save or load on this machine did."""
    builds: int
    fallbacks: list[Fallback]
    notes: list[str]
    phase_seconds: dict[str, float] = field(default_factory=dict)
    trials: int = 0
    speedup: None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        lines = [
            f"{self.model}, loaded on {self.device} in {sum(self.phase_seconds.values()):.2f} s.",
            f"A call launches {self.triton_kernels} generated kernels and makes {self.library_calls} library calls.",
            f"{self.builds} kernels were built. "
            + ("The answer was checked just now." if self.checked else "The answer was checked here before."),
            *(f"{fallback.op} runs in ATen: {fallback.reason}" for fallback in self.fallbacks),
        ]
        return "\n".join([*lines, *self.notes])


class LoadedModel(nn.Module):
    """For inference, with the weights and the kind of call that were saved."""

    def __init__(self, contents: Contents, runner: Runner, device: torch.device, report: LoadReport) -> None:
        super().__init__()
        types = [contents.graph.inputs[place].type for place in contents.places("argument")]
        self._signature = Signature(contents.positional, contents.arguments, types, device)
        self._runner, self._build_result = runner, builder(contents.result, len(contents.results))
        self.device, self.report, self.training = device, report, False

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = self._signature.tensors_of(args, kwargs)
        with torch.no_grad():
            return self._build_result(self._runner(tensors))

    def __repr__(self) -> str:
        return f"<loaded {self.report.model}{self._signature} on {self.device}>"
