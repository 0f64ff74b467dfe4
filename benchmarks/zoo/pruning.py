"""Cuts a model down to about one block for each stage."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn


def pruned(model: nn.Module, sample: Tensor) -> nn.Module:
    """Drops each block that follows one of its class and keeps its input's shape, except for the first of a class."""
    scout = copy.deepcopy(model)  # The model's own first call, with its set-up, is left for the compiler.
    originals = dict(zip(scout.modules(), model.modules(), strict=True))
    for stack, names in _drop_repeats(scout, sample):
        _drop(originals[stack], names)
    return model


@torch.no_grad()
def _drop_repeats(model: nn.Module, sample: Tensor) -> Iterator[tuple[nn.Module, list[str]]]:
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
            blocks = _drop(stack, repeats)
            try:
                model(sample)
            except (RuntimeError, IndexError):  # As where the blocks' results are concatenated.
                vars(stack)["_modules"] = blocks
            else:
                yield stack, repeats


def _drop(stack: nn.Module, names: list[str]) -> dict[str, nn.Module]:
    """Gives the blocks as they were."""
    blocks = vars(stack)["_modules"]
    kept = {name: block for name, block in blocks.items() if name not in names}
    is_numbered = all(map(str.isdigit, blocks))
    vars(stack)["_modules"] = {str(place): each for place, each in enumerate(kept.values())} if is_numbered else kept
    return blocks
