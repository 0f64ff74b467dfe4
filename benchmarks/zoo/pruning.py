"""Cuts a model down to about one block for each stage."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn


@torch.no_grad()
def pruned(model: nn.Module, sample: Tensor) -> nn.Module:
    """Drops each block that follows one of its class and keeps its input's shape, except for the first of a class."""
    stacks = [each for each in model.modules() if isinstance(each, nn.Sequential | nn.ModuleList)]
    keeps_shape: set[nn.Module] = set()

    def observe(block: nn.Module, args: tuple[object, ...], result: object) -> None:
        before, after = args[0] if args else None, result[0] if isinstance(result, tuple) else result
        if isinstance(before, Tensor) and isinstance(after, Tensor) and before.shape == after.shape:
            keeps_shape.add(block)

    hooks = [block.register_forward_hook(observe) for stack in stacks for block in stack if block is not None]
    model.eval()(sample)
    for hook in hooks:
        hook.remove()
    seen: set[type] = set()
    for stack in stacks:
        repeats = []
        for (_, previous), (name, block) in itertools.pairwise(stack.named_children()):
            if block in keeps_shape and type(block) is type(previous):
                repeats += [name] * (type(block) in seen)
                seen.add(type(block))
        if repeats:
            _drop(stack, repeats, lambda: model(sample))
    return model


def _drop(stack: nn.Module, names: list[str], run: Callable[[], object]) -> None:
    """Unless the model then fails, as one that concatenates its blocks' results does."""
    blocks = vars(stack)["_modules"]
    kept = {name: block for name, block in blocks.items() if name not in names}
    is_numbered = all(map(str.isdigit, blocks))
    vars(stack)["_modules"] = {str(place): each for place, each in enumerate(kept.values())} if is_numbered else kept
    try:
        run()
    except (RuntimeError, IndexError):
        vars(stack)["_modules"] = blocks
