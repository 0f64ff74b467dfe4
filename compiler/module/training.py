"""Calls that train: which those are, and their backward pass for checking and timing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from compiler.accuracy import FEW_VALUES, Verdict, judge, judge_gradients
from compiler.capture.autocast import NO_AUTOCAST, autocasting
from compiler.capture.structure import tensors_in
from compiler.errors import summarize
from compiler.module.check import Baseline, Call
from compiler.module.example import Example
from compiler.module.reachable import Reachable
from compiler.reference import Upcasting
from compiler.torch_private import without_gradient_hooks
from compiler.training.program import fill_with_noise

CHECKPOINTED = (
    "A training call ran eagerly because it was made under checkpoint() or other saved-tensor hooks. "
    "Compile the module that calls checkpoint() instead."
)


def is_trained(owner: nn.Module | None, forward: Callable[..., Any]) -> bool:
    """Whether a call with gradients enabled is meant for training, and not one that forgot `no_grad()`."""
    for module in Reachable(forward, enter_modules=False).modules if owner is None else (owner,):
        if module.training and any(parameter.requires_grad for parameter in module.parameters()):
            return True
    return False


def baseline_of(forward: Callable[..., Any], example: Example) -> Baseline:
    return (_TrainingBaseline if example.trains else Baseline)(forward, example)


class Step:
    """A backward pass from made-up gradients of all results, which touches no `.grad` and fires no tensor's hook."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._sources = [tensor for tensor in tensors if tensor.requires_grad]
        with torch.enable_grad():  # Given tensors, `autograd.grad` would leave the reference's function mode.
            self._edges = [get_gradient_edge(source) for source in self._sources]
        self._seeds: dict[tuple[int, torch.Size], Tensor] = {}

    def gradients(self, result: Any, retain_graph: bool) -> Sequence[Tensor | None]:
        ends = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
        if not ends:
            return [None] * len(self._sources)
        for place, end in enumerate(ends):
            if (place, end.shape) not in self._seeds:
                self._seeds[place, end.shape] = fill_with_noise(torch.empty_like(end), place)
        seeds = [self._seeds[place, end.shape] for place, end in enumerate(ends)]
        edges = [get_gradient_edge(end) for end in ends]
        with autocasting(NO_AUTOCAST), without_gradient_hooks(self._sources):
            return torch.autograd.grad(edges, self._edges, seeds, retain_graph=retain_graph, allow_unused=True)

    def of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # The history of a tensor that the user computed is theirs to free.
        retain_graph = not all(source.is_leaf for source in self._sources)

        def forward_and_backward(*args: Any, **kwargs: Any) -> Any:
            with torch.enable_grad():
                result = function(*args, **kwargs)
            self.gradients(result, retain_graph)
            torch.clear_autocast_cache()  # As the end of each step's autocast region does.
            return result

        return forward_and_backward


class _TrainingBaseline(Baseline):
    """The answers end with a gradient for each tensor that has one in eager."""

    _reached: list[bool] | None = None

    @functools.cached_property
    def _step(self) -> Step:
        return Step(self.rehearsal.reachable.tensors)

    def _call(self, function: Call) -> Any:
        leaves = [tensor for tensor in self.rehearsal.reachable.tensors if tensor.requires_grad and tensor.is_leaf]
        before = [leaf.grad for leaf in leaves]
        try:
            for leaf in leaves:  # The model may call `backward()` itself.
                leaf.grad = None
            with torch.enable_grad():
                return super()._call(function)
        finally:
            torch.clear_autocast_cache()
            for leaf, gradient in zip(leaves, before, strict=True):
                leaf.grad = gradient

    def _answers(self, result: Any, upcasting: Upcasting | None = None) -> list[Tensor]:
        answers = [answer.detach() for answer in super()._answers(result)]
        if upcasting:
            upcasting.in_backward = True
        try:
            gradients = self._step.gradients(result, retain_graph=True)
        except RuntimeError as error:
            if self._reached is not None or isinstance(error, torch.OutOfMemoryError):
                raise
            self.obstacle = f"Its gradients cannot be checked, since torch.autograd.grad raised {summarize(error)}"
            gradients = []
        reached = [gradient is not None for gradient in gradients]
        if self._reached not in (None, reached):
            raise RuntimeError("other tensors have gradients than in eager")
        self._reached = reached
        return answers + [gradient.detach().to_dense() for gradient in gradients if gradient is not None]

    def _judge(self, ours: list[Tensor], reference: list[Tensor]) -> Verdict:
        if len(ours) != len(self._eager):
            return super()._judge(ours, reference)
        count, rows = len(ours) - sum(self._reached or ()), list(zip(ours, self._eager, reference, strict=True))
        # A loss is one number, so it gets the room that a small gradient does.
        verdicts = [
            (judge_gradients if got.is_floating_point() and got.numel() < FEW_VALUES else judge)(
                [got], [eager], [exact]
            )
            for got, eager, exact in rows[:count]
        ]
        gradients = judge_gradients(ours[count:], self._eager[count:], reference[count:])
        verdicts.append(replace(gradients, problem=gradients.problem and f"in a gradient, {gradients.problem}"))
        return max(verdicts, key=lambda verdict: (not verdict.right, verdict.error))
