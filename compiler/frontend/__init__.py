"""From the user's call to compiled graphs.

A call of the `dropin` goes by `dispatch` to the `specialization` for its `key`, whose `traced_call` has `dynamo` run
the Python with a `graph_call` in each graph's place. A frozen model takes a `shortcut` past that, under a `watch`.

A new kind of call goes, if the `recompile_policy` agrees, to the model's `compilation`. `specializing` traces it, the
`graph_compiler` hands each graph to the engine, and `python_check` compares the graph with the Python.

Calls whose sizes vary form `families`. A `sized_call` then stands in for each graph, and `ranges` prepares `up_to`.
`size_guards` let new sizes take the shortcut.

`spellings` makes calls alike that only pass their arguments differently. The `ledger` counts every call, and keeps the
cause of each compilation, which `kinds` puts into words.

`generate()` is taken over in `libraries`, and runs on the loop in `decoding`. `jobs` finds the modules that a pipeline,
a method, a cell or a script calls.

The `controller` is what the tuner, reports and saving use.
"""

from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from compiler.engine.settings import Settings
from compiler.frontend.controller import Controller
from compiler.frontend.dropin import CONTROLLER, drop_in, within_data_parallel
from compiler.frontend.jobs.holdings import holds_modules
from compiler.frontend.jobs.job import Job
from compiler.frontend.jobs.methods import ORIGINAL, as_job
from compiler.frontend.libraries import options_off_for
from compiler.frontend.validation import check_model
from compiler.support.errors import UsageError
from compiler.support.torch_private import without_torch_compile

__all__ = ["Controller", "compile_job", "compile_model", "compiled", "controller_of", "find_controller", "is_job"]


def compile_model(model: Any, settings: Settings) -> Any:
    """Nothing is compiled until `Compilation.prepare`, or the first call."""
    model = _original(model)
    check_model(model)
    if isinstance(model, DistributedDataParallel):
        return within_data_parallel(model, controller_of(compile_model(model.module, settings)))
    return compiled(Controller(model, replace(settings, disable=settings.disable | options_off_for(model))))


def compiled(controller: Controller) -> Any:
    """A module's other methods, such as `encode`, are a job."""
    model, controller.on_copied = controller.model, compiled
    is_module = isinstance(model, nn.Module)
    controller.job = Job(controller.settings, lambda: dict(model.named_children()), controller) if is_module else None
    return drop_in(controller, controller.job)


def is_job(value: Any) -> bool:
    """Whether it is an object that is no module, but holds some, as a pipeline does."""
    return not isinstance(value, nn.Module) and holds_modules(value)


def compile_job(original: Any, settings: Settings) -> tuple[Any, Job]:
    original = getattr(original, ORIGINAL) if ORIGINAL in vars(type(original)) else original
    return as_job(original, job := Job(settings, lambda: vars(original))), job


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
