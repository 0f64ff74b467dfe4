"""What a compiled model overrides of transformers' `generate()`.

The prompt's pass is an ordinary call. Each later token goes to one of the model's `steps`: from our own `loop`, or one
by one from transformers'.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache
from transformers.generation.utils import GenerationMixin

from compiler.engine.background import background
from compiler.frontend.compilation import own_forward_of
from compiler.frontend.controller import Controller
from compiler.frontend.decoding.replayed import Refused
from compiler.frontend.decoding.samplers import Samplers
from compiler.frontend.dropin import CONTROLLER, drop_in
from compiler.frontend.ledger import this_thread
from compiler.frontend.libraries import within_hook
from compiler.frontend.libraries.transformers import HAS_KNOWN_LOOP, OWN_STEPS
from compiler.frontend.libraries.transformers.caches import grows, is_filled
from compiler.frontend.libraries.transformers.in_jobs import GENERATE_WITH
from compiler.frontend.libraries.transformers.loop import Loop
from compiler.frontend.libraries.transformers.processors import first_for_host
from compiler.frontend.libraries.transformers.step_call import CACHE, ENCODED, Names, StepCall, is_step
from compiler.frontend.libraries.transformers.steps import Steps
from compiler.runtime.cuda_graph import is_capturing
from compiler.support.torch_private import has_global_hooks, has_hooks, is_observed

_LONGEST_WAIT_S = 10.0
_EAGER_STEPS = "generate() runs the model's decoding steps eagerly. {}"
_LATER_PASS = "A pass that adds several tokens to a filled cache, as a chat's next turn does, runs eagerly."
_IN_USE = "Another generate() of this model was using the compiled step's cache."
_HOST_LOOP = "generate() runs its compiled steps in transformers' own loop, which waits for each token, because of {}."


@dataclass
class _Run:
    """One `generate()`."""

    has_steps: bool
    most_tokens: int = 1 << 30


class _Thread(threading.local):
    run: _Run | None = None


class Generation:
    """`model` is the controller's own, or the one that it wraps. `forward` gives that model's uncompiled forward."""

    def __init__(self, controller: Controller, model: Any, forward: Callable[[], Callable[..., Any]]) -> None:
        self._compilation, self._dispatch, self._model = controller.compilation, controller.dispatcher.call, model
        self._forward, self._own_forward = forward, own_forward_of(model)
        self.ledger, self.samplers = controller.ledger, Samplers(self._compilation)
        self.steps = Steps(self._compilation, model, forward)
        self._thread, self._lock = _Thread(), threading.Lock()
        self._encoder: tuple[nn.Module, nn.Module] | None = None

    def members(self) -> dict[str, Any]:
        """For a subclass of the model's class."""
        cls = type(self._model)

        def override(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(getattr(cls, name))
            def overriding(fast: Any, /, *args: Any, **kwargs: Any) -> Any:
                return method(fast, getattr(super(type(fast), fast), name), *args, **kwargs)

            return overriding

        def generate_with(fast: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return self._generate(fast, functools.partial(generate, fast), *args, **kwargs)

        methods = {"generate": self._generate, "_prepare_cache_for_generation": self._prepare_cache}
        methods |= {"_sample": self._sample} if cls._sample is GenerationMixin._sample else {}
        methods |= {"get_encoder": self._get_encoder} if hasattr(cls, "get_encoder") else {}
        members = {name: override(name, method) for name, method in methods.items()}  # type: ignore[arg-type]
        return members | OWN_STEPS | {GENERATE_WITH: generate_with}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Every call of the compiled model."""
        if torch.compiler.is_dynamo_compiling() or (run := self._thread.run) is None:
            return self._dispatch(args, kwargs)
        if args or torch.is_grad_enabled() or is_observed() or not is_filled(kwargs.get(CACHE)):
            return self._dispatch(args, kwargs)
        reason, inputs = _LATER_PASS, "several tokens"
        if is_step(kwargs, Names.of(self._model)):
            try:
                return self._step(run, kwargs)
            except Refused as refusal:
                reason, inputs = _EAGER_STEPS.format(refusal), "a decoding step"
        if not grows(kwargs[CACHE]) or self._compilation.example is None:
            return self._dispatch(args, kwargs)
        self._compilation.notes[reason] = None
        self._compilation.uses.count += 1
        return self.ledger.run_eagerly(reason, inputs, self._forward(), args, kwargs)

    def may_skip_calls(self) -> bool:
        """Whether calling the model would do nothing but run its forward."""
        model = self._model
        if (
            own_forward_of(model) is not self._own_forward
            or within_hook(model)
            or type(model).__call__ is not nn.Module.__call__
        ):
            return False
        return not (has_hooks(model) or has_global_hooks())

    def _step(self, run: _Run, kwargs: dict[str, Any]) -> Any:
        """The call's own cache is copied in and added to, so that the loop may do with it what it likes."""
        if not run.has_steps:
            raise Refused(_IN_USE)
        compiled, bound = self.steps.ready(call := StepCall(self._model, kwargs), 0, run.most_tokens)
        logits = bound(call.cursor(0))[: call.batch, None]
        compiled.step.store(call, 1)
        if bound.obstacle:
            self.ledger.eager(bound.obstacle, str(compiled.step.sizes))
        else:
            self.ledger.compiled_calls += this_thread.counts
        encoded = {} if call.encoded is None else {"encoder_last_hidden_state": kwargs[ENCODED][0]}
        return compiled.output_type(logits=logits, **{CACHE: kwargs[CACHE]}, **encoded)

    def _generate(self, fast: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_observed() or is_capturing():
            return generate(*args, **kwargs)
        if (run := this_thread.run) is not None:
            return run.call(self._compilation, functools.partial(self._generate, fast, generate, *args, **kwargs))
        with self._running():
            return background.around(functools.partial(generate, *args, **kwargs))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Threads take turns, which is quicker than eager. The limit is for one that waits for another's tokens."""
        outer = self._thread.run
        has_steps = outer is None and self._lock.acquire(timeout=_LONGEST_WAIT_S)
        self._thread.run = _Run(has_steps)
        try:
            if has_steps:
                self.steps.begin()
            with self._compilation.generating():
                yield
        finally:
            self._thread.run = outer
            if has_steps:
                self._lock.release()

    def _prepare_cache(
        self, fast: Any, prepare: Callable[..., Any], config: Any, kwargs: Any, mode: Any, batch: int, most_tokens: int
    ) -> Any:
        """Our steps have a static cache already. Another that nobody sees would only cost a plan for each length."""
        if run := self._thread.run:
            run.most_tokens = most_tokens
            is_seen = config.return_dict_in_generate or kwargs.get(CACHE) is not None
            if config.cache_implementation == "static" and run.has_steps and not (is_seen or self.steps.refusals):
                config = copy.copy(config)
                config.cache_implementation = None
        return prepare(config, kwargs, mode, batch, most_tokens)

    def _sample(
        self,
        fast: Any,
        sample: Callable[..., Any],
        /,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **kwargs: Any,
    ) -> Any:
        config, run = generation_config, self._thread.run
        if run and run.has_steps and isinstance(kwargs.get(CACHE), Cache) and kwargs["use_cache"]:
            cause = _cause_for_host(fast, input_ids, logits_processor, stopping_criteria, config, synced_gpus)
            if not cause:
                return Loop(self, fast, input_ids, config, streamer).run(logits_processor, stopping_criteria, kwargs)
            self._compilation.notes[_HOST_LOOP.format(cause)] = None
        return sample(input_ids, logits_processor, stopping_criteria, config, synced_gpus, streamer, **kwargs)

    def _get_encoder(self, fast: Any, get_encoder: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Within `generate()`, the encoder is compiled too."""
        encoder = get_encoder(*args, **kwargs)
        if self._thread.run is None or encoder is fast or not isinstance(encoder, nn.Module):
            return encoder
        if CONTROLLER in vars(type(encoder)):
            return encoder
        if self._encoder is None or self._encoder[0] is not encoder:
            self._encoder = encoder, drop_in(Controller(encoder, self._compilation.settings, self._compilation))
        return self._encoder[1]


def _cause_for_host(fast: Any, prompt: torch.Tensor, processors: Any, criteria: Any, config: Any, synced: bool) -> str:
    """What our own loop cannot do, if anything."""
    if not HAS_KNOWN_LOOP:
        return "a release of transformers that is newer than nbtune"
    if prompt.dim() != 2 or prompt.device != fast.device:
        return "a prompt that is not a batch on the model's device"
    if (part := first_for_host([*processors, *criteria], prompt.shape[1])) is not None:
        return f"the {getattr(part, '__name__', type(part).__name__)}"
    update = getattr(fast._update_model_kwargs_for_generation, "__func__", None)
    causes = {
        "synced_gpus": synced,
        "its use as an assistant": config.is_assistant,
        "the hidden states or attentions that it returns": config.output_attentions or config.output_hidden_states,
        "the model's own handling of each step": update is not GenerationMixin._update_model_kwargs_for_generation,
        "the lack of a length limit": criteria.max_length is None,
    }
    return next((cause for cause, applies in causes.items() if applies), "")
