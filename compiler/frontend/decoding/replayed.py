"""A module of ours, compiled as one graph. Its guards are checked once, and then it is called many times."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compiler.engine.graph_runner import GraphRunner
from compiler.engine.settings import Settings
from compiler.frontend.compilation import Compilation
from compiler.frontend.dynamo.varying import Varying
from compiler.frontend.example import Example
from compiler.frontend.graph_call import GraphCall
from compiler.frontend.ledger import BUSY, RunEagerly, one_compilation, own_calls, this_thread
from compiler.frontend.reachable import Reachable
from compiler.frontend.shortcut import Wiring
from compiler.frontend.specializing import specialize
from compiler.frontend.traced_call import TracedCall
from compiler.frontend.uses import Uses
from compiler.frontend.watch import Objects, Watch
from compiler.runtime.cuda_graph import CudaGraph
from compiler.runtime.watching import current_watcher
from compiler.support.errors import BadInputs, summarize
from compiler.support.lock import compile_lock_if_free


class Refused(Exception):
    """The message says in a sentence why it cannot be replayed."""


@contextlib.contextmanager
def plain_modes() -> Iterator[None]:
    """For tensors and traces that serve calls under `inference_mode` and calls outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Replayed:
    """Making one compiles it for calls like `args`, and may raise `Refused`. It reads every weight where it is."""

    def __init__(
        self, module: nn.Module, args: Sequence[Tensor], compilation: Compilation, settings: Settings, label: str
    ) -> None:
        self.module, self._compilation, self._label = module, compilation, label
        with compile_lock_if_free() as is_held, plain_modes(), own_calls(), one_compilation():
            if not is_held:
                raise Refused(BUSY)
            self._example, began = Example(tuple(args), {}, trains=False), time.perf_counter()
            try:
                with compilation.around_compiling():
                    self.found, _ = specialize(
                        module.forward, self._example, settings, Uses(), compilation.ledger, False, Varying()
                    )
            except BadInputs as error:
                raise Refused(f"It raises {summarize(error.__cause__ or error)}.") from None
        self.found.inputs = label
        compilation.ledger.compiled("generate() needed it.", label, time.perf_counter() - began)

    def bind(self) -> Bound:
        """For the module as it is now, which may have to be traced again. May raise `Refused`."""
        found, args, forward = self.found, self._example.args, self.module.forward
        if not isinstance(found.run, TracedCall):
            raise Refused(found.record.why_not_compiled())
        with plain_modes(), one_compilation():
            peek, outcome = found.run.capture.peek(forward, args, {}), this_thread.outcome
        if outcome.cause:
            self._compilation.ledger.compiled(outcome.cause, self._label, outcome.compile_seconds)
        if peek is None and found.has_breaks and not outcome.obstacle:
            first = next(each for each in found.fallbacks if each.kind == "graph_break")
            raise Refused(f"It has a graph break at {first.where}: {first.reason}")
        if peek is None or not isinstance(peek.graph, GraphCall) or peek.graph.runner is None:
            raise Refused(outcome.obstacle or found.record.why_not_compiled())
        if peek.outputs is None:
            raise Refused("It changes Python objects, as a hook that collects activations does.")
        found.record.first_call = [peek.graph.runner]
        self._follow_narrow_weights(peek.graph.runner, peek.tensors)
        return Bound(peek.graph, Wiring.of(peek, peek.graph.trace.arguments, args, ()), peek.tensors, forward)

    def _follow_narrow_weights(self, runner: GraphRunner, tensors: Sequence[Tensor]) -> None:
        if (narrow := runner.program.narrow_inputs) is None:
            return
        weights = [tensors[place] for place in narrow.places]
        addresses = [each.data_ptr() for each in weights]
        if not (runner.watch and runner.watch.holds() and addresses == narrow.addresses):
            runner.watch = Watch(Objects(Reachable()), weights, (), self._compilation.uses)
            runner.program.narrow_again(tensors)


class Bound:
    def __init__(self, graph: GraphCall, wiring: Wiring, inputs: Sequence[Tensor], forward: Callable[..., Any]) -> None:
        assert graph.runner is not None
        self.runner, self.written = graph.runner, [inputs[place] for place in graph.runner.written]
        self._graph, self._wiring, self._forward = graph, wiring, forward
        self._run: Callable[[Sequence[Tensor]], Sequence[Any]] = graph.runner
        self.obstacle: str | None = None
        """Why the latest call ran as Python, if it did."""

    @property
    def cuda_graph(self) -> CudaGraph | None:
        """The one that the next call will replay, if it will do nothing else than that and its arguments' copies."""
        runner, trace = self.runner, self._graph.trace
        needs_host = trace.logs or trace.warnings or runner.program.unread_draws or current_watcher()
        if self._run is runner or runner.is_due or self.obstacle or needs_host:
            return None
        reads_in_place = len(runner.program.inputs.copied) == len(self._wiring.arguments)
        return runner.program.executable.graph if reads_in_place else None

    def __call__(self, *args: Tensor) -> Any:
        try:
            outputs = self._graph.run(self._wiring.inputs_for(args), self._run)
        except RunEagerly as signal:
            self.obstacle = signal.reason
            return self._forward(*args)
        self._run, self.obstacle = self.runner.run_unchecked, None  # The weights are bound by now.
        return self._wiring.result_of(outputs, args)
