"""A `LightningModule`, whose steps call its networks and not its `forward`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from compiler.frontend.controller import Controller
from compiler.frontend.dropin import CONTROLLER, drop_in

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class _Thread(threading.local):
    is_in_step = False


def members_for(controller: Controller) -> dict[str, Any]:
    """Within a step, `self.network` is that network compiled."""
    model, cls, thread = controller.model, type(controller.model), _Thread()
    networks: dict[nn.Module, Any] = {}

    def get(fast: Any, name: str) -> Any:
        value = getattr(model, name)
        if torch.compiler.is_dynamo_compiling():
            return value
        if not (thread.is_in_step and _is_network(value)):
            controller.compilation.uses.count += 1  # Whoever gets at a frozen model's tensors may edit them unseen.
            return value
        if value not in networks:
            networks[value] = drop_in(controller.new_part(value))
        return networks[value]

    def in_step(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(cls, name))
        def run(fast: Any, /, *args: Any, **kwargs: Any) -> Any:
            outer, thread.is_in_step = thread.is_in_step, True
            try:
                return getattr(cls, name)(fast, *args, **kwargs)
            finally:
                thread.is_in_step = outer

        return run

    return {"__getattr__": get, **{name: in_step(name) for name in _STEPS}}


def _is_network(value: Any) -> bool:
    """Metrics and losses have no parameters, and a container has no `forward`."""
    if not isinstance(value, nn.Module) or CONTROLLER in vars(type(value)) or type(value).forward is nn.Module.forward:
        return False
    return next(value.parameters(), None) is not None
