"""Shows autograd a whole graph as one op."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.capture.tracing_private import never_traced
from compiler.engine.batched_gradients import for_each_in_batch
from compiler.engine.program import result_of
from compiler.engine.training_program import TrainingProgram
from compiler.support.errors import UsageError
from compiler.support.torch_private import apply_of, backward_retains_graph

_SECOND_ORDER = (
    "A compiled backward pass cannot be differentiated again (create_graph=True).\n"
    "For that loss, call the original model: it shares its weights with the compiled one."
)
_FREED = (
    "Trying to backward through the graph a second time. All results of one compiled call share a backward pass.\n"
    "Add the losses up, or pass retain_graph=True to all but the last backward()."
)


class Differentiable:
    def __init__(self, program: TrainingProgram, weights: Collection[int]) -> None:
        self.program, self.graph, self._updated = program, program.joint, program.joint.updated
        self._written = [place for place, _ in self.graph.captured.mutations if place not in weights]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        inputs = list(tensors)
        for place in self._updated:  # The gradient must reach its history as it was before the write.
            inputs[place] = tensors[place].clone()
        outputs = apply_of(_Compiled)(self, *inputs)
        recipes = self.program.results_for(tensors)
        torch.autograd.graph.increment_version([tensors[place] for place in self._written])
        for place, result in zip(self._updated, recipes, strict=False):
            # A leaf can only have been written to through `detach()`, as an embedding's `max_norm` does.
            with torch.set_grad_enabled(not (tensors[place].is_leaf and tensors[place].requires_grad)):
                tensors[place].copy_(outputs[result.source])
        results = [result_of(result, tensors, outputs) for result in recipes]
        for place in self.graph.detached:
            results[place] = results[place].detach() if results[place].requires_grad else results[place]
        return results[len(self._updated) :]


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: Differentiable, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, activations = owner.program.forward(tensors)
        ctx.owner, ctx.activations = owner, activations
        ctx.save_for_backward(*[tensors[place] for place in activations.weights])
        ctx.set_materialize_grads(False)
        differentiable = owner.graph.differentiable
        ctx.mark_non_differentiable(*[output for place, output in enumerate(outputs) if place not in differentiable])
        return tuple(outputs)

    @staticmethod
    @never_traced
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, tangents)


def _backward(ctx: Any, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    if torch.is_grad_enabled():
        raise UsageError(_SECOND_ORDER)
    if ctx.activations is None:
        raise RuntimeError(_FREED)  # The type that eager raises.
    ctx.saved_tensors  # noqa: B018 (raises if a weight was written to since the forward pass)
    owner, activations = ctx.owner, ctx.activations
    if not backward_retains_graph():
        ctx.activations = None
    backward = functools.partial(owner.program.backward, activations)
    return for_each_in_batch(backward, [tangents[place] for place in owner.graph.differentiable])
