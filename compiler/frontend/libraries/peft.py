"""peft's wrappers, whose `generate()` goes straight to the model within."""

from __future__ import annotations

import functools
from typing import Any

from peft import PeftModel
from transformers.generation.utils import GenerationMixin

from compiler.frontend.controller import Controller
from compiler.frontend.libraries.transformers.generation import Generation
from compiler.frontend.subclassing import sharing_state, subclass_with

_EAGER = "generate() runs eagerly with an adapter that depends on the prompt, or with several in one batch."


class _Overriding:
    """Another object, with some of its attributes replaced."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)


def can_generate(model: Any) -> bool:
    return isinstance(model, PeftModel) and isinstance(model.get_base_model(), GenerationMixin)


def members_for(controller: Controller) -> dict[str, Any]:
    model, cls = controller.model, type(controller.model)
    inner = _compiled_base(controller)

    @functools.wraps(cls.generate)
    def generate(fast: Any, /, *args: Any, **kwargs: Any) -> Any:
        config = model.active_peft_config
        is_plain = not (config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None))
        if not is_plain or kwargs.keys() & model.special_peft_forward_args or "forward" in vars(inner):
            controller.compilation.notes[_EAGER] = None
            controller.compilation.uses.count += 1
            return controller.ledger.run_eagerly(_EAGER, "", model.generate, args, kwargs)
        tuner = _Overriding(model.base_model, generate=inner.generate)
        return cls.generate(_Overriding(model, base_model=tuner, get_base_model=lambda: inner), *args, **kwargs)

    return {"generate": generate}


def _compiled_base(controller: Controller) -> Any:
    """It shares the base model's state. Its calls other than decoding steps are the compiled wrapper's."""
    base = controller.model.get_base_model()
    cls, generation = type(base), Generation(controller, base, lambda: base.forward)

    @functools.wraps(cls.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return generation.call(args, kwargs)

    members = {**generation.members(), "forward": forward, "__module__": cls.__module__}
    return sharing_state(subclass_with(cls, members), base)
