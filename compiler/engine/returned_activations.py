"""Shows autograd which of a call's results are made from which, as a loss is from the logits.

The compiled backward pass follows those paths itself. They are handed to autograd only if someone may be looking.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.capture.tracing_private import never_traced
from compiler.engine.training_call import TrainingCall
from compiler.support.draws import draws_are_private
from compiler.support.torch_private import apply_of, backward_has_targets, hooks_of


def linked(call: TrainingCall, outputs: Sequence[Tensor], dependencies: Mapping[int, Sequence[int]]) -> list[Tensor]:
    results, tokens = list(outputs), dict[int, Tensor]()
    for output, others in dependencies.items():
        for other in others:
            if other not in tokens:
                tokens[other] = _source(call, other, results[other])
        results[output] = _dependent(call, output, results[output], *(tokens[other] for other in others))
    return results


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
    """Adds to an output's gradient what reaches it from the other outputs."""

    @staticmethod
    def forward(ctx: Any, call: TrainingCall, output: int, value: Tensor) -> Tensor:
        ctx.call, ctx.output, ctx.value, ctx.hooks = call, output, weakref.ref(value), hooks_of(value)
        ctx.set_materialize_grads(False)
        return value.new_empty(0)

    @staticmethod
    @never_traced
    def backward(ctx: Any, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
        value, call = ctx.value(), ctx.call
        may_be_target = value is not None and backward_has_targets() and call.is_repeatable and not draws_are_private()
        is_watched = ctx.hooks or (value is not None and value.retains_grad) or may_be_target
        return None, None, call.inner_gradient(ctx.output) if is_watched else None


_dependent, _source = apply_of(_Dependent), apply_of(_Source)
