"""Gradients for a graph that is compiled for inference, as when `no_grad()` was forgotten.

The compiled forward pass runs all the same. If `backward()` is ever called, torch runs that call's graph again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from compiler.capture.autocast import autocasting, current_autocast
from compiler.capture.trace import example_value, output_values, returned_inputs
from compiler.program import Program
from compiler.tracing_private import set_frame_callback


class Recomputation:
    """`graph` was traced with gradients enabled, so it tells which outputs need them."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self.graph, given = graph, returned_inputs(graph)
        values = enumerate(output_values(graph))
        self.places = [place for place, each in values if getattr(each, "requires_grad", False) and place not in given]
        """Of the outputs that autograd must see made."""
        groups = defaultdict(list)
        for place, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            fake = example_value(node)
            is_vector = isinstance(fake, Tensor) and fake.dim() == 1 and not fake.requires_grad
            if is_vector and any("_norm" in str(user.target) for user in node.users):
                groups[fake.dtype, fake.device].append(place)
        self.statistics = list(groups.values())
        """A call in train mode would update these inputs unseen by autograd, so each call keeps a copy."""

    def attach(self, outputs: Sequence[Any], tensors: Sequence[Tensor], program: Program) -> list[Any]:
        results = list(outputs)
        # Autograd cannot save an inference tensor, but eager may not have needed to.
        tensors = [each.clone() if each.is_inference() else each for each in tensors]
        made = _Recompute.apply(self, program, [outputs[place] for place in self.places], *tensors)
        for place, result in zip(self.places, made, strict=True):
            results[place] = result
        return results


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Recomputation, program: Program, outputs: list[Tensor], *tensors: Tensor) -> Any:
        ctx.plan, ctx.autocast = plan, current_autocast()
        ctx.weights, ctx.held = program.held_weights()
        ctx.statistics = [torch.cat([tensors[place] for place in group]) for group in plan.statistics]
        saved: list[Any] = list(tensors)
        for group in plan.statistics:
            for place in group:
                saved[place] = None
        ctx.sizes = [[tensors[place].numel() for place in group] for group in plan.statistics]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple([output.detach() for output in outputs])  # Autograd forbids writing to a view made here.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        prior = set_frame_callback(None)  # `backward()` may have been called from code that Dynamo watches.
        try:
            return None, None, None, *_gradients(ctx, gradients)
        finally:
            set_frame_callback(prior)


def _gradients(ctx: Any, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    create_graph, inputs = torch.is_grad_enabled(), list(ctx.saved_tensors)
    copied = {place for group in ctx.plan.statistics for place in group}
    for group, joined, sizes in zip(ctx.plan.statistics, ctx.statistics, ctx.sizes, strict=True):
        for place, part in zip(group, joined.split(sizes), strict=True):
            inputs[place] = part
    for place, weight in ctx.weights.items():
        if weight.data_ptr() != inputs[place].data_ptr() and place not in copied:
            inputs[place] = weight.detach().requires_grad_(inputs[place].requires_grad)
    with torch.enable_grad(), autocasting(ctx.autocast):
        # The gradient stops at these views, so the inputs' own hooks fire once, and their history counts once.
        inputs = [each.view_as(each) if each.requires_grad else each for each in inputs]
        outputs = ctx.plan.graph(*inputs)
    pairs = [(outputs[place], each) for place, each in zip(ctx.plan.places, gradients, strict=True) if each is not None]
    if not pairs:
        return [None] * len(inputs)
    ends, seeds = zip(*pairs, strict=True)
    wanted = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(ends, wanted, seeds, create_graph=create_graph, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in inputs]
