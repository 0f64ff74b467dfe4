"""Shows autograd which of a call's results are made from which, as a loss is from the logits.

The compiled backward pass follows those paths itself. They are handed to autograd only if someone may be looking.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from compiler.capture.ancestry import ancestry
from compiler.capture.fx_import import Result
from compiler.capture.joint import TrainingGraph
from compiler.capture.tracing_private import never_traced
from compiler.engine.program import result_of
from compiler.engine.training_call import TrainingCall
from compiler.support.draws import draws_are_private
from compiler.support.torch_private import apply_of, backward_has_targets, hooks_of


class Lineage:
    """Results are known by their places in `joint.results`."""

    def __init__(self, graph: fx.GraphModule, joint: TrainingGraph) -> None:
        returned: Any = graph.graph.output_node().args[0]
        inputs, recipes, places = graph.graph.find_nodes(op="placeholder"), joint.results, dict[fx.Node, int]()
        for place, node in enumerate([*(inputs[each] for each in joint.updated), *returned]):
            is_made = type(recipes[place]) is Result and not recipes[place].of_input and place not in joint.detached
            if is_made and recipes[place].source in joint.differentiable:
                places.setdefault(node, place)
        found = ancestry(graph.graph, places) if len(places) > 1 else {}
        self._earlier = {places[node]: [places[each] for each in others] for node, others in found.items()}
        self._has_paths = any(self._earlier.values())

    def results(
        self, call: TrainingCall, recipes: Sequence[Any], tensors: Sequence[Tensor], outputs: list[Tensor]
    ) -> list[Any]:
        """It replaces some of `outputs`."""
        made, tokens, linked = dict[int, Tensor](), dict[int, Tensor](), set[int]()
        for place, earlier in self._earlier.items() if self._has_paths and torch.is_grad_enabled() else ():
            source = recipes[place].source
            others = [each for each in earlier if recipes[each].source != source]
            if others and source not in linked:
                tokens |= {each: _source(call, each, made[each]) for each in others if each not in tokens}
                outputs[source] = _dependent(call, source, outputs[source], *(tokens[each] for each in others))
            linked.add(source)
            made[place] = result = result_of(recipes[place], tensors, outputs)
            if wholes := [made[each] for each in earlier if each not in others and recipes[place].view is not None]:
                made[place] = wholes[-1].as_strided(result.shape, result.stride(), result.storage_offset())
        return [
            made[place] if place in made else result_of(each, tensors, outputs) for place, each in enumerate(recipes)
        ]


class _Dependent(torch.autograd.Function):
    """Tells the call an output's tangent, before the outputs that it is made from need theirs."""

    @staticmethod
    def forward(ctx: Any, call: TrainingCall, output: int, value: Tensor, *tokens: Tensor) -> Tensor:
        ctx.call, ctx.output, ctx.count = call, output, len(tokens)
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    @never_traced
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if (tangent := tangents[0]) is not None:
            ctx.call.state.tangents[ctx.output] = tangent
        return None, None, tangent, *[None] * ctx.count


class _Source(torch.autograd.Function):
    """Adds to a result's gradient what reaches it from the others."""

    @staticmethod
    def forward(ctx: Any, call: TrainingCall, place: int, value: Tensor) -> Tensor:
        ctx.call, ctx.place, ctx.value, ctx.hooks = call, place, weakref.ref(value), hooks_of(value)
        ctx.set_materialize_grads(False)
        return value.new_empty(0)

    @staticmethod
    @never_traced
    def backward(ctx: Any, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
        value, call = ctx.value(), ctx.call
        may_be_target = value is not None and backward_has_targets() and call.is_repeatable and not draws_are_private()
        is_watched = ctx.hooks or (value is not None and value.retains_grad) or may_be_target
        return None, None, call.inner_gradient(ctx.place) if is_watched else None


_dependent, _source = apply_of(_Dependent), apply_of(_Source)
