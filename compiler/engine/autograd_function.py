"""Shows autograd a graph as a chain of ops, one for each segment of its backward pass."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from compiler.capture.tracing_private import never_traced
from compiler.engine.returned_activations import Lineage
from compiler.engine.training_call import TrainingCall
from compiler.engine.training_program import TrainingProgram
from compiler.support.torch_private import apply_of


class Differentiable:
    def __init__(
        self, program: TrainingProgram, graph: fx.GraphModule, weights: Collection[int], notes: dict[str, None]
    ) -> None:
        """`graph` is what the program was compiled from. Calls add to `notes`."""
        self._program, self._graph, self._joint, self._notes = program, graph, program.joint, notes
        self._written = [place for place, _ in self._joint.captured.mutations if place not in weights]
        self._lineage = Lineage(graph, self._joint)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Any]:
        inputs, updated = list(tensors), self._joint.updated
        for place in updated:  # The gradient must reach its history as it was before the write.
            inputs[place] = tensors[place].clone()
        call = TrainingCall(self._program, self._graph, inputs, self._notes)
        outputs, recipes = self._run(call, inputs), self._program.results_for(tensors)
        torch.autograd.graph.increment_version([tensors[place] for place in self._written])
        results = self._lineage.results(call, recipes, tensors, outputs)
        for place, result in zip(updated, recipes, strict=False):
            # A leaf can only have been written to through `detach()`, as an embedding's `max_norm` does.
            with torch.set_grad_enabled(not (tensors[place].is_leaf and tensors[place].requires_grad)):
                tensors[place].copy_(outputs[result.source])
        for place in self._joint.detached:
            results[place] = results[place].detach() if results[place].requires_grad else results[place]
        return results[len(updated) :]

    def _run(self, call: TrainingCall, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs, activations = call.forward()
        first, *later = self._program.inputs_by_segment(activations)
        token = None
        for places in reversed(later):
            token = _segment(call, places, token, *(inputs[place] for place in places))
        read = [inputs[place] for place in activations.passes.plans.read.intersection(activations.weights)]
        return list(_first_segment(call, (first, outputs, read), token, *(inputs[place] for place in first)))


class _FirstSegment(torch.autograd.Function):
    """Has the call's outputs. Its `token` orders the other segments after it."""

    @staticmethod
    def forward(ctx: Any, call: TrainingCall, parts: Any, token: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.places, outputs, read = parts
        _remember(ctx, call, token)
        ctx.save_for_backward(*read)
        differentiable = call.program.joint.differentiable
        ctx.mark_non_differentiable(*[output for place, output in enumerate(outputs) if place not in differentiable])
        return tuple(outputs)

    @staticmethod
    @never_traced
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.call.require_activations()
        ctx.saved_tensors  # noqa: B018 (raises if a weight was written to since the forward pass)
        ctx.call.begin_backward(tangents)
        return _gradients(ctx)


class _Segment(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: TrainingCall, places: list[int], token: Tensor | None, *inputs: Tensor) -> Tensor:
        ctx.places = places
        _remember(ctx, call, token)
        return torch.empty(0, device=call.program.inputs.device)

    @staticmethod
    @never_traced
    def backward(ctx: Any, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx)


def _remember(ctx: Any, call: TrainingCall, token: Tensor | None) -> None:
    ctx.call, ctx.token = call, None if token is None else token.detach()
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any) -> tuple[Tensor | None, ...]:
    return None, None, ctx.token, *ctx.call.next_gradients(ctx.places, ctx.token is None)


_first_segment, _segment = apply_of(_FirstSegment), apply_of(_Segment)
