"""Eager and compiled calls that can be repeated for timing, where the user's own call cannot."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from compiler.capture.checkpoint_private import checkpointed
from compiler.capture.fx_graphs import copied
from compiler.engine.graph_runner import GraphRunner
from compiler.runtime.copying import copy_all
from compiler.support.draws import Drawing
from compiler.verify.baseline import BackwardPass, Run


@dataclass(frozen=True)
class TimedCalls:
    eager: Callable[[], Any]
    compiled: Callable[[], Any]
    note: str | None = None
    """What was timed, if not the user's own call."""


def graph_calls(runners: Sequence[GraphRunner], reason: str) -> TimedCalls:
    """The captured graphs alone, on copies of what they write. To be used under `private_draws`."""
    pairs = {runner: _calls_of(runner) for runner in dict.fromkeys(runners)}

    def run_all(side: int) -> None:
        for runner in runners:
            pairs[runner][side]()

    note = f"The times are those of the model's graphs alone, without its Python, because {reason}."
    return TimedCalls(functools.partial(run_all, 0), functools.partial(run_all, 1), note)


def _calls_of(runner: GraphRunner) -> tuple[Callable[[], Any], Callable[[], Any]]:
    trial, backward, graph = runner.trial(), BackwardPass(), runner.graph
    with runner.modes():
        if runner.program.draws:
            graph = _drawing_privately(graph, trial.inputs()[0])
        inputs, leaves = trial.inputs()
    counters = [
        (inputs[place], trial.tensors[place]) for place in trial.written if not inputs[place].is_floating_point()
    ]
    is_fresh_each_time = bool(set(trial.written).intersection(trial.differentiated))

    def call(run: Run) -> None:
        with runner.modes(), torch.set_grad_enabled(runner.trains):
            given, sources = trial.inputs() if is_fresh_each_time else (inputs, leaves)
            backward(run(given), sources)
            torch.clear_autocast_cache()  # As the end of each step's autocast region does.
            if counters:  # A position would run past its end.
                copy_all(*zip(*counters, strict=True))

    return functools.partial(call, lambda tensors: graph(*tensors)), functools.partial(call, runner.run_unchecked)


def _drawing_privately(module: fx.GraphModule, tensors: Sequence[Tensor]) -> fx.GraphModule:
    """Only the nodes that draw are put under the mode, which would slow the others."""
    module, drawing = copied(module), Drawing()

    def private(target: Any, *args: Any, **kwargs: Any) -> Any:
        with drawing:
            return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)

    class Marking(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if node.target is checkpointed:  # Its body runs again in the backward pass.
                body, *operands = self.fetch_args_kwargs_from_env(node)[0]
                setattr(module, str(node.all_input_nodes[0].target), _drawing_privately(body, operands))
                return super().run_node(node)
            before, result = drawing.count, super().run_node(node)
            if drawing.count > before:
                node.op, node.target = (
                    "call_function",
                    functools.wraps(private)(functools.partial(private, node.target)),
                )
            return result

    with drawing, torch.no_grad():
        Marking(module).run(*tensors)
    module.recompile()
    return module
