"""A training call's captured graph, run again on torch's kernels, for what its compiled backward pass cannot give."""

from __future__ import annotations

import contextlib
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


def dependencies(graph: fx.GraphModule, joint: TrainingGraph) -> dict[int, list[int]]:
    """For each of the joint graph's outputs that is made from other results of the call, those others."""
    returned: Any = graph.graph.output_node().args[0]
    own = {
        node: result.source
        for node, result in zip(returned, joint.results[len(joint.updated) :], strict=True)
        if type(result) is Result and not result.of_input and result.source in joint.differentiable
    }
    above: dict[fx.Node, frozenset[int]] = {}
    for node in graph.graph.nodes:
        operands = node.all_input_nodes
        above[node] = frozenset(own[each] for each in operands if each in own).union(
            *(above[each] for each in operands)
        )
    found: dict[int, list[int]] = {}
    for node in graph.graph.nodes:  # In their order, and once for all views of one output.
        if node in own and own[node] not in found:
            found[own[node]] = sorted(above[node] - {own[node]})
    return {output: others for output, others in found.items() if others}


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
        self.outputs: dict[int, Tensor] = {}
        for recipe, result in zip(recipes, results, strict=True):
            if type(recipe) is Result and not recipe.of_input and result.requires_grad:
                self.outputs.setdefault(recipe.source, result if recipe.view is None else base_of(result))

    def gradients(
        self, targets: Sequence[Tensor], tangents: Mapping[int, Tensor], totals: Collection[int]
    ) -> Sequence[Tensor | None]:
        """The tangents of the outputs in `totals` include what reaches those from the others."""
        if not (tangents and targets):
            return [None] * len(targets)
        with contextlib.ExitStack() as stack:
            for output in tangents.keys() & totals:
                stack.enter_context(self.outputs[output].register_hook(lambda _, total=tangents[output]: total))  # type: ignore[misc]
            ends = [self.outputs[output] for output in tangents]
            options = {"retain_graph": True, "create_graph": torch.is_grad_enabled(), "allow_unused": True}
            return torch.autograd.grad(ends, targets, list(tangents.values()), **options)  # type: ignore[arg-type]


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
