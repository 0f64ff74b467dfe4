"""Gradients for a graph that is compiled for inference, as when `no_grad()` was forgotten.

The compiled forward pass runs all the same. If `backward()` is ever called, torch runs that call's graph again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from compiler.capture.fx_graphs import example_value, output_values, returned_inputs
from compiler.capture.tracing_private import never_traced
from compiler.engine.program import Program
from compiler.support.autocast import Autocast, autocasting, current_autocast
from compiler.support.draws import Drawing, private_draws
from compiler.support.torch_private import apply_of


class Recomputation:
    """`graph` was traced with gradients enabled, so it tells which outputs need them."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self.graph, given = graph, returned_inputs(graph)
        values = enumerate(output_values(graph))
        self.places = [place for place, each in values if getattr(each, "requires_grad", False) and place not in given]
        """Of the outputs that autograd must see made."""
        groups = defaultdict[Any, dict[int, int]](dict)
        for place, node in enumerate(graph.graph.find_nodes(op="placeholder")):
            fake = example_value(node)
            is_vector = isinstance(fake, Tensor) and fake.dim() == 1 and not fake.requires_grad
            if is_vector and any("_norm" in str(user.target) for user in node.users):
                groups[fake.dtype, fake.device][place] = len(fake)
        self.statistics = list(groups.values())
        """Positions and lengths. A call in train mode updates these unseen by autograd, so each call keeps a copy."""
        copied = {place for group in self.statistics for place in group}
        self.saved = [place for place in range(len(graph.graph.find_nodes(op="placeholder"))) if place not in copied]

    def attach(self, outputs: Sequence[Any], tensors: Sequence[Tensor], program: Program) -> list[Any]:
        results, saved = list(outputs), [tensors[place] for place in self.saved]
        if any(map(Tensor.is_inference, saved)):  # Autograd cannot save one, but eager may not have needed to.
            saved = [each.clone() if each.is_inference() else each for each in saved]
        statistics = [torch.cat([tensors[place] for place in group]) for group in self.statistics]
        inputs = program.inputs
        call = _Call(self, statistics, inputs.borrowed, inputs.storages(), current_autocast(), program.draws)
        made = _apply(call, [outputs[place] for place in self.places], *saved)
        for place, result in zip(self.places, made, strict=True):
            results[place] = result
        return results


class _Call(NamedTuple):
    plan: Recomputation
    statistics: list[Tensor]
    weights: dict[int, Tensor]
    held: list[object]
    autocast: Autocast
    draws: bool
    """Whether the graph draws numbers that it does not read. Its second run must not advance the generator."""


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, outputs: list[Tensor], *saved: Tensor) -> Any:
        ctx.call = call
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return tuple([output.detach() for output in outputs])  # Autograd forbids writing to a view made here.

    @staticmethod
    @never_traced
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        with private_draws(), Drawing() if ctx.call.draws else nullcontext():
            return None, None, *_gradients(ctx.call, ctx.saved_tensors, gradients)


_apply = apply_of(_Recompute)


def _gradients(call: _Call, saved: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    create_graph, plan = torch.is_grad_enabled(), call.plan
    inputs = dict(zip(plan.saved, saved, strict=True))
    for place, weight in call.weights.items():
        if place in inputs and weight.data_ptr() != inputs[place].data_ptr():  # It has been given other data since.
            inputs[place] = weight.detach().requires_grad_(inputs[place].requires_grad)
    for group, joined in zip(plan.statistics, call.statistics, strict=True):
        inputs.update(zip(group, joined.split(list(group.values())), strict=True))
    with torch.enable_grad(), autocasting(call.autocast):
        # The gradient stops at these views, so the inputs' own hooks fire once, and their history counts once.
        inputs = {place: each.view_as(each) if each.requires_grad else each for place, each in inputs.items()}
        outputs = plan.graph(*(inputs[place] for place in sorted(inputs)))
    pairs = [(outputs[place], each) for place, each in zip(plan.places, gradients, strict=True) if each is not None]
    if not pairs:
        return [None] * len(saved)
    ends, seeds = zip(*pairs, strict=True)
    wanted = {place: inputs[place] for place in plan.saved if inputs[place].requires_grad}
    found = torch.autograd.grad(ends, [*wanted.values()], seeds, create_graph=create_graph, allow_unused=True)
    by_place = dict(zip(wanted, found, strict=True))
    return [by_place.get(place) for place in plan.saved]
