"""The compiled module: a drop-in for the user's model, and the controller behind it.

`dropin` hands each call to the `controller`, which looks up its `key`. Once `admission` lets a new kind of call in, it
is copied to an `example` and compiled to a `specialization`, which `check` compares with eager. Each such run is a
`rehearsal`, after which all that is `reachable` from the model is put back. With gradients enabled, a call either is
`training`, or has forgotten `no_grad()` and goes through `gradients`.
"""

from typing import Any

from compiler.errors import UsageError
from compiler.module.controller import Controller
from compiler.module.dropin import CONTROLLER, drop_in
from compiler.module.validation import check_model
from compiler.settings import Settings
from compiler.torch_private import without_torch_compile

__all__ = ["Controller", "compile_model", "controller_of"]


def compile_model(model: Any, settings: Settings) -> Any:
    """Nothing is compiled until `Controller.prepare`, or the first call."""
    model = _original(model)
    check_model(model)
    return drop_in(Controller(model, settings))


def controller_of(fast: Any) -> Controller:
    controller = _find_controller(fast)
    if controller is None:
        raise UsageError(f"This {type(fast).__name__} was not made by nbtune.compile or nbtune.autotune.")
    return controller


def _find_controller(value: Any) -> Controller | None:
    # A wrapper may pass on the attributes of a compiled model that it holds.
    controller = getattr(value, CONTROLLER, None)
    return controller if isinstance(controller, Controller) and controller.compiled is value else None


def _original(model: Any) -> Any:
    """Compiling twice gains nothing."""
    model = without_torch_compile(model)
    controller = _find_controller(model)
    return model if controller is None else _original(controller.model)
