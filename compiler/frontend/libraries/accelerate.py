"""accelerate's hooks, which wrap a module's `forward` to move its weights and inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from accelerate.hooks import CpuOffload, SequentialHook
from torch import nn


def within_hook(model: nn.Module) -> Any:
    """The `forward` that a hook has wrapped, if the module's is that wrapper."""
    wrapper = getattr(vars(model).get("forward"), "func", None)
    return vars(model).get("_old_forward") if getattr(wrapper, "__module__", None) == "accelerate.hooks" else None


def with_hook(model: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """The hook runs as Python round `forward`, which so finds its weights in place."""

    def hooked(*args: Any, **kwargs: Any) -> Any:
        hook: Any = model._hf_hook
        args, kwargs = hook.pre_forward(model, *args, **kwargs)
        with torch.no_grad() if hook.no_grad else contextlib.nullcontext():
            output = forward(*args, **kwargs)
        return hook.post_forward(model, output)

    hooked.__wrapped__ = forward  # type: ignore[attr-defined]
    return hooked


def offloads_layers(model: nn.Module) -> bool:
    def offloads(hook: Any, is_child: bool) -> bool:
        if isinstance(hook, SequentialHook):
            return any(offloads(each, is_child) for each in hook.hooks)
        return bool(getattr(hook, "offload", False)) or (is_child and isinstance(hook, CpuOffload))

    return any(offloads(vars(each).get("_hf_hook"), each is not model) for each in model.modules())
