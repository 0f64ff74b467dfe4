"""Compares a captured graph with the Python that it was traced from, where that can be run without an effect."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from compiler.capture.fx_graphs import dtypes_in
from compiler.frontend.dynamo.capture import Peek
from compiler.frontend.private_copy import Call, NotCopyableError, PrivateCopy
from compiler.runtime.lanes import make_room_for_check
from compiler.support.draws import Drawing, private_draws
from compiler.support.errors import summarize
from compiler.support.quiet import silently
from compiler.support.structure import tensors_in
from compiler.support.writes import EffectError, WriteGuard
from compiler.verify.accuracy import judge
from compiler.verify.baseline import BackwardPass, Trial

_SAMPLES = 4096
NESTED = (
    "The model uses nested tensors, whose sizes depend on values. "
    "An nn.TransformerEncoder does so for a padding mask: build it with enable_nested_tensor=False."
)


class NotRepeatableError(Exception):
    pass


def difference(
    call: Call,
    peek: Peek[Any],
    graph: fx.GraphModule,
    written: Collection[int],
    eager_error: float,
    trains: bool = False,
) -> str | None:
    """For a call that changes no Python object. A model may take another branch while it is traced.

    Raises a `NotRepeatableError` if that cannot be told.
    """
    assert peek.outputs is not None
    differentiated = [place for place, each in enumerate(peek.tensors) if trains and each.requires_grad]
    make_room_for_check()
    try:
        tensors = [[peek.tensors[place] for place in places] for places in (written, differentiated)]
        copy = PrivateCopy(call, (), tensors[0], aliased=tensors[1])
        guard, drawing = WriteGuard(copy.written), Drawing()
        with silently(), _keeping_activations(trains), private_draws(), guard, drawing:
            theirs = _answers(tensors_in(copy.function(*copy.args, **copy.kwargs)), copy.written, copy.aliased)
    except (NotCopyableError, EffectError, torch.OutOfMemoryError):
        raise NotRepeatableError from None
    except Exception as error:
        return f"eager raises {summarize(error)}"
    inputs, leaves = Trial(peek.tensors, written, differentiated).inputs()
    with torch.set_grad_enabled(trains), private_draws(), Drawing():
        made = dict(zip(map(id, peek.outputs), graph(*inputs), strict=True))
        made |= dict(zip(map(id, peek.tensors), inputs, strict=True))
        results = [made.get(id(each), each) for each in tensors_in(peek.result)]
        ours = _answers(results, [inputs[place] for place in written], leaves)
    verdict = judge(ours, theirs, theirs)
    epsilon = max([torch.finfo(each).eps for each in dtypes_in(graph) if each.is_floating_point], default=0.0)
    # The two may call other kernels of torch's, each with eager's own error.
    if verdict.right or verdict.error <= 4 * eager_error + 16 * epsilon:
        return None
    if drawing.count:  # Other kernels may also use the same random numbers in another order.
        raise NotRepeatableError
    return NESTED if guard.saw_nested else verdict.problem


def _answers(results: list[Tensor], written: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
    """The gradients count as one, since some are only noise."""
    try:
        gradients = BackwardPass()(results, leaves)
    finally:
        torch.clear_autocast_cache()
    answers = [each.detach() for each in (*results, *written)]
    parts = [_sample(leaf, gradient) for leaf, gradient in zip(leaves, gradients, strict=True)]
    return [*answers, torch.cat(parts)] if parts else answers


def _sample(leaf: Tensor, gradient: Tensor | None) -> Tensor:
    """A few of a gradient's values, to spare the memory of a second set."""
    flat = (torch.zeros_like(leaf) if gradient is None else gradient.to_dense()).flatten()
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    return flat[:: max(len(flat) // _SAMPLES, 1) | 1].float().cpu()


def _keeping_activations(trains: bool) -> AbstractContextManager[object]:
    """Without, a call with gradients enabled needs no more memory than one under `no_grad`."""
    return nullcontext() if trains else saved_tensors_hooks(lambda tensor: None, lambda packed: packed)
