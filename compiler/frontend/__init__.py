"""From the user's call to compiled graphs.

A call of the `dropin` goes by `dispatch` to the `specialization` for its `key`, whose `traced_call` has `dynamo` run
the Python with a `graph_call` in each graph's place. A frozen model takes a `shortcut` past that, under a `watch`.

A new kind of call goes, if the `recompile_policy` agrees, to the model's `compilation`. `specializing` traces it, the
`graph_compiler` hands each graph to the engine, and `python_check` compares the graph with the Python.

Calls whose sizes vary form `families`. A `sized_call` then stands in for each graph, and `ranges` prepares `up_to`.
`size_guards` let new sizes take the shortcut.

`spellings` makes calls alike that only pass their arguments differently. The `ledger` counts every call, and keeps the
cause of each compilation, which `kinds` puts into words.

`generate()` is taken over in `libraries`, and runs on the loop in `decoding`.

The `controller` is what the tuner, reports and saving use.
"""

from dataclasses import replace
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from compiler.engine.settings import Settings
from compiler.frontend.controller import Controller
from compiler.frontend.dropin import CONTROLLER, drop_in, within_data_parallel
from compiler.frontend.libraries import options_off_for
from compiler.frontend.validation import check_model
from compiler.support.errors import UsageError
from compiler.support.torch_private import without_torch_compile

__all__ = ["Controller", "compile_model", "controller_of", "find_controller"]


def compile_model(model: Any, settings: Settings) -> Any:
    """Nothing is compiled until `Compilation.prepare`, or the first call."""
    model = _original(model)
    check_model(model)
    if isinstance(model, DistributedDataParallel):
        return within_data_parallel(model, controller_of(compile_model(model.module, settings)))
    return drop_in(Controller(model, replace(settings, disable=settings.disable | options_off_for(model))))


def controller_of(fast: Any) -> Controller:
    controller = find_controller(fast)
    if controller is None:
        raise UsageError(f"This {type(fast).__name__} was not made by nbtune.compile or nbtune.autotune.")
    return controller


def find_controller(value: Any) -> Controller | None:
    # A wrapper may pass on the attributes of a compiled model that it holds.
    controller = getattr(value, CONTROLLER, None)
    is_own = CONTROLLER in vars(type(value)) or getattr(controller, "compiled", None) is value
    return controller if isinstance(controller, Controller) and is_own else None


def _original(model: Any) -> Any:
    """Compiling twice gains nothing."""
    model = without_torch_compile(model)
    controller = find_controller(model)
    if controller is None or isinstance(model, DistributedDataParallel):
        return model
    return _original(controller.model)
