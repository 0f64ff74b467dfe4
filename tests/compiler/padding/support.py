"""Traces a function with symbolic sizes, compiles it for one bucket, and compares smaller calls with eager."""

import torch

from compiler.capture.shape_env_private import size_oblivious
from compiler.engine.buckets import Bucket
from compiler.engine.padded_runner import PaddedRunner, SizedGraph
from compiler.engine.settings import Settings
from compiler.ir.layout import densified, same_layout
from tests.support import as_list, expected, problems

BAD_INDEX = 1 << 20


class Traced:
    """Every dimension of the inputs is symbolic, until an op fixes it."""

    def __init__(self, function, inputs, trains=False):
        self.function, self.run = function, None

        def backend(graph, examples):
            self.graph = graph
            return lambda *given: self.run(given)

        def lower(given):
            weights = [place for place, each in enumerate(given) if isinstance(each, torch.nn.Parameter)]
            self.sized = SizedGraph(self.graph, given, weights, trains)
            return self.graph(*given)

        torch._dynamo.reset()
        self._compiled = torch.compile(lambda *tensors: as_list(function(*tensors)), backend=backend, fullgraph=True)
        self._trains, self._first = trains, None
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())))
        with size_oblivious():
            self.call(inputs, lower)
        self._first = self.graph

    def call(self, inputs, run):
        """`run` takes the graph's place."""
        self.run = run
        with torch.set_grad_enabled(self._trains):
            result = self._compiled(*inputs)
        assert self._first in (None, self.graph), "These sizes need another trace."
        return result

    def tensors(self, inputs):
        found = []
        self.call(inputs, lambda given: found.extend(self.sized.boxed(given)) or self.graph(*given))
        return found

    def compile(self, largest, example, executor="auto"):
        """For the bucket with the sizes of the call `largest`. Those that differ in `example` are padded."""
        sized = self.sized
        most, tensors = sized.symbols.read(self.tensors(largest)), self.tensors(example)
        padded = frozenset(number for number, value in enumerate(sized.symbols.read(tensors)) if value != most[number])
        padding = sized.padding(Bucket(most, padded))
        assert padding, f"No rule: {sized.exact}"
        with torch.set_grad_enabled(self._trains):
            self.runner = PaddedRunner(sized, padding, tensors, Settings(strict=True, executor=executor))
        return self

    def __call__(self, *inputs):
        """With NaN and bad indices in the padding."""

        def run(given):
            tensors = self.sized.boxed(given)
            values = self.sized.symbols.read(tensors)
            assert self.sized.ladder.allows(values), self.sized.symbolic.conditions
            assert self.runner.padding.serves(values)
            static = self.runner.program.inputs
            self.runner.program.executable.passes()  # Recording runs the plan, which must not see only NaN.
            for place in static.arguments:
                if place < len(tensors):
                    spoil(static.tensors[place])
            return self.runner(tensors)

        return self.call(inputs, run)


def spoil(tensor):
    is_float = tensor.is_floating_point() or tensor.is_complex()
    tensor.fill_(
        torch.nan if is_float else True if tensor.dtype == torch.bool else min(BAD_INDEX, torch.iinfo(tensor.dtype).max)
    )


def check_sizes(function, make_inputs, largest, *smaller, executor="auto"):
    """`make_inputs` takes each tuple of sizes. The first of `smaller` must differ from `largest` in all that vary."""
    torch.manual_seed(0)
    traced = Traced(function, make_inputs(*smaller[0])).compile(
        make_inputs(*largest), make_inputs(*smaller[0]), executor
    )
    for sizes in (largest, *smaller):
        assert_as_eager(traced, make_inputs(*sizes))
    return traced


def assert_as_eager(traced, inputs):
    ours, (eager, reference) = traced(*inputs), expected(traced.function, inputs)
    shapes = [each.shape for each in inputs]
    assert not (found := problems(ours, eager, reference)), (shapes, found)
    for got, theirs in zip(ours, eager, strict=True):
        layouts = theirs.stride(), densified(theirs.shape, theirs.stride())
        assert any(same_layout(got.shape, got.stride(), each) for each in layouts) or 0 in theirs.stride(), shapes
