"""Torch's private names for optimisers, `GradScaler` and the hooks on gradients."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.graph import get_gradient_edge
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
)
from torch.utils.hooks import RemovableHandle

add_to_each, scale_each = torch._foreach_add_, torch._foreach_mul_
use_count: Callable[[Tensor], int] = Tensor._use_count  # type: ignore[attr-defined]

_TORCH = os.path.dirname(torch.__file__) + os.sep
_watching: set[int] = set()
_own_hooks = 0


def clamp_each(tensors: list[Tensor], bound: float) -> None:
    torch._foreach_clamp_min_(tensors, -bound)
    torch._foreach_clamp_max_(tensors, bound)


def is_torchs_own(owner: Any, name: str) -> bool:
    """Whether nobody has overridden, patched or wrapped the method."""
    for function in (getattr(owner, name), getattr(type(owner), name)):
        while function is not None:
            if not getattr(getattr(function, "__code__", None), "co_filename", "").startswith(_TORCH):
                return False
            function = getattr(function, "__wrapped__", None)
    return True


def has_step_hooks(optimizer: Any) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks.keys() - _watching)


def watch_steps(hook: Callable[[Any, Any, Any], None]) -> None:
    """It is told of every optimiser's step but those of our kernels, which raise their tensors' versions instead."""
    _watching.add(register_optimizer_step_post_hook(hook).id)


def note_step(optimizer: Any) -> None:
    """Marks the optimiser as stepped. Otherwise its scheduler would warn that it was stepped before the optimiser."""
    if "step" in vars(optimizer):
        optimizer._opt_called = True


def has_gradient_hooks(leaves: Iterable[Tensor]) -> bool:
    return any(each._backward_hooks or each._post_accumulate_grad_hooks for each in leaves)


def has_accumulator_hooks(leaf: Tensor) -> bool:
    """On its `AccumulateGrad` node. A node's hooks share a dict, which a further hook's handle shows."""
    global _own_hooks
    node, _own_hooks = get_gradient_edge(leaf).node, _own_hooks + 2
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return any(len(each.hooks_dict_ref() or ()) > 1 for each in (after, before))


def hooks_made() -> int:
    """How many of any kind others have registered so far."""
    return RemovableHandle.next_id - _own_hooks


def scaler_tensors(scaler: GradScaler) -> list[Tensor]:
    """Its scale and its count of good steps, once it has made them."""
    return [each for each in (scaler._scale, scaler._growth_tracker) if each is not None]


def scaler_is_fresh(scaler: GradScaler) -> bool:
    return bool(scaler_tensors(scaler)) and not scaler._per_optimizer_states


@dataclass(frozen=True)
class ScaleUpdate:
    """`GradScaler.update()` on the device. Two are equal if one CUDA graph serves both."""

    addresses: tuple[int, ...]
    factors: tuple[float, float, int]
    tensors: list[Tensor] = field(compare=False)

    @staticmethod
    def of(scaler: GradScaler) -> ScaleUpdate:
        factors = scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()
        return ScaleUpdate(tuple(map(Tensor.data_ptr, tensors := scaler_tensors(scaler))), factors, tensors)

    def __call__(self, found_inf: Tensor) -> None:
        torch._amp_update_scale_(self.tensors[0], self.tensors[1], found_inf, *self.factors)
