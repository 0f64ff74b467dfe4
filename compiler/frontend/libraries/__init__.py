"""What nbtune knows of other libraries, a module for each. None is imported before the user imports its library."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import CodeType
from typing import Any

from torch import nn

_LARGE_MODEL_BYTES = 2560 << 20
_OFFLOADED = (
    "The model runs eagerly, because {} moves its layers in and out during each call, and a plan would hold them all. "
    "Offload whole models instead, as enable_model_cpu_offload() does."
)
_OTHER_RELEASE = "generate() needs transformers 5.12 or a later 5.x, or else a static cache, to be compiled."


def is_pure_method(function: Any) -> bool:
    """Whether its result depends only on its object's attributes and its arguments, and it changes nothing."""
    if "transformers.configuration_utils" not in sys.modules:
        return False
    from compiler.frontend.libraries.transformers import PURE_METHODS

    return any(function is each for each in PURE_METHODS)


def set_up_test(function: Any) -> Callable[[Any], bool] | None:
    """For a function that readies a module once and changes none of its results: what tells that it has done so."""
    if "transformers.configuration_utils" not in sys.modules:
        return None
    from compiler.frontend.libraries.transformers import set_up_test

    return set_up_test(function)


def _generates(model: Any) -> bool:
    generation = sys.modules.get("transformers.generation.utils")
    return generation is not None and isinstance(model, generation.GenerationMixin)


def _holds_language_model(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(map(_generates, model.modules()))


def options_off_for(model: Any) -> set[str]:
    """A large language model's merged projections would be a second copy of a tenth of it, for next to no gain."""
    is_large = _holds_language_model(model) and sum(each.nbytes for each in model.parameters()) > _LARGE_MODEL_BYTES
    return {"merge_projections"} if is_large else set()


def overrides_for(controller: Any) -> tuple[Callable[[tuple[Any, ...], dict[str, Any]], Any], dict[str, Any]]:
    """For a compiled module: what makes its calls, and the methods that a library's kind of model needs replaced."""
    model, compilation = controller.model, controller.compilation
    if not _holds_language_model(model):
        return controller.dispatcher.call, {}
    from compiler.frontend.libraries.transformers import HAS_KNOWN_CACHES, OWN_STEPS

    if HAS_KNOWN_CACHES and _generates(model):
        from compiler.frontend.libraries.transformers.generation import Generation

        generation = Generation(controller, model, lambda: compilation.forward)
        return generation.call, generation.members()
    if HAS_KNOWN_CACHES and "peft.peft_model" in sys.modules:
        from compiler.frontend.libraries import peft

        if peft.can_generate(model):
            return controller.dispatcher.call, peft.members_for(controller)
    if not _generates(model):
        return controller.dispatcher.call, {}
    compilation.notes[_OTHER_RELEASE] = None
    return controller.dispatcher.call, OWN_STEPS


@contextlib.contextmanager
def joining_jobs(is_program: bool) -> Iterator[None]:
    """Around a job's run. A program may import a library later, but does so before it builds one of its models."""

    def join(*_: Any) -> None:
        if hasattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin"):
            from compiler.frontend.libraries.transformers.in_jobs import see_generate_calls

            see_generate_calls()

    join()
    with nn.modules.module.register_module_module_registration_hook(join) if is_program else contextlib.nullcontext():
        yield


def within_hook(model: nn.Module) -> Any:
    """The `forward` that accelerate has put a hook round, if it has."""
    if "_hf_hook" not in vars(model) or "accelerate.hooks" not in sys.modules:
        return None
    from compiler.frontend.libraries.accelerate import within_hook

    return within_hook(model)


def with_hook(model: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` in the place of the one that is `within_hook`."""
    if within_hook(model) is None:
        return forward
    from compiler.frontend.libraries.accelerate import with_hook

    return with_hook(model, forward)


def offloading_of(model: nn.Module) -> str | None:
    """Why it is not compiled, if a library keeps only some of its layers on the device."""
    for library in ("accelerate", "diffusers"):
        if f"{library}.hooks" in sys.modules and import_module(f"{__name__}.{library}").offloads_layers(model):
            return _OFFLOADED.format(library)
    return None


def is_unused_cache(value: Any) -> bool:
    """Whether it is a KV cache that a call is about to fill."""
    if not type(value).__module__.startswith("transformers.cache_utils"):
        return False
    from compiler.frontend.libraries.transformers import HAS_KNOWN_CACHES

    if not HAS_KNOWN_CACHES:
        return False
    from compiler.frontend.libraries.transformers.caches import is_unused

    return is_unused(value)


def is_triton_kernel(value: Any) -> bool:
    if "triton.runtime" not in sys.modules:
        return False
    from compiler.frontend.libraries.triton import KERNEL

    return issubclass(type(value), KERNEL)


def is_triton_launch(code: CodeType) -> bool:
    """Whether it is what `kernel[grid](...)` or `kernel.run(...)` calls."""
    if code.co_name not in ("<lambda>", "run") or "triton.runtime" not in sys.modules:
        return False
    from compiler.frontend.libraries.triton import RUNTIME

    return code.co_filename.startswith(RUNTIME)
