"""A training call's captured graph, run again on torch's kernels, for what its compiled backward pass cannot give."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from compiler.capture.fx_import import Result
from compiler.capture.joint import TrainingGraph
from compiler.support.torch_private import apply_of, base_of

Draws = dict[torch.Generator, Tensor]


def generator_states(devices: Collection[torch.device]) -> Draws:
    generators = (torch.cuda.default_generators[each.index] for each in devices if each.type == "cuda")
    return {generator: generator.get_state() for generator in (torch.default_generator, *generators)}


class Rerun:
    """Making one runs the forward pass, so it must be made under that call's autocast."""

    def __init__(
        self,
        graph: fx.GraphModule,
        joint: TrainingGraph,
        recipes: Sequence[Any],
        tensors: Sequence[Tensor],
        values: Sequence[Tensor],
        draws: Draws,
    ) -> None:
        """`values` are what `tensors` held in that call. The graph may write to them."""
        with torch.enable_grad(), _repeating(draws):
            pairs = zip(tensors, values, strict=True)
            self.inputs = [_stand_in(each, [value]) if each.requires_grad else value for each, value in pairs]
            written = {*joint.updated, *(place for place, _ in joint.captured.mutations)}
            given = [each.clone() if place in written else each for place, each in enumerate(self.inputs)]
            results = [*(given[place] for place in joint.updated), *graph(*given)]
        self.results, self._recipes = results, recipes
        self._outputs: dict[int, Tensor] = {}
        for recipe, result in zip(recipes, results, strict=True):
            if type(recipe) is Result and not recipe.of_input and result.requires_grad:
                self._outputs.setdefault(recipe.source, result if recipe.view is None else base_of(result))

    def gradients(
        self, targets: Sequence[Tensor], tangents: Mapping[int, Tensor], totals: Collection[int]
    ) -> Sequence[Tensor | None]:
        """`tangents` are those of the joint graph's outputs. They include all that reaches the results in `totals`."""
        if not (tangents and targets):
            return [None] * len(targets)
        with contextlib.ExitStack() as stack:
            for place in totals:
                total = tangents.get(self._recipes[place].source) if self._recipes[place].view is None else None
                stack.enter_context(self.results[place].register_hook(functools.partial(_instead, total)))
            ends = [self._outputs[output] for output in tangents]
            options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
            return torch.autograd.grad(ends, targets, list(tangents.values()), **options)  # type: ignore[arg-type]


def _instead(total: Tensor | None, gradient: Tensor) -> Tensor:
    return torch.zeros_like(gradient) if total is None else total


class _StandIn(torch.autograd.Function):
    """An input's old value. A first gradient stops at it, so that the input's hooks fire once, and a second goes on."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, value: list[Tensor]) -> Tensor:
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


_stand_in = apply_of(_StandIn)


@contextlib.contextmanager
def _repeating(draws: Draws) -> Iterator[None]:
    """As `checkpoint` does. Fused attention's dropout takes no generator of ours."""
    now = {generator: generator.get_state() for generator in draws}
    try:
        for generator, state in draws.items():
            generator.set_state(state)
        yield
    finally:
        for generator, state in now.items():
            generator.set_state(state)
