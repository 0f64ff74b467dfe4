"""Compiles a model for each kind of call: ahead of time for an example, or on demand during a call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from compiler.engine.graph_runner import BadInputs
from compiler.engine.settings import Fallback, Settings
from compiler.frontend.dynamo.capture import Forward
from compiler.frontend.dynamo.effects import find_effects
from compiler.frontend.example import Example
from compiler.frontend.graph_call import Record
from compiler.frontend.key import call_key, is_trained
from compiler.frontend.reachable import Reachable
from compiler.frontend.specialization import Specialization
from compiler.frontend.specializing import specialize
from compiler.frontend.validation import check_ready, error_of, rejection
from compiler.frontend.watch import Uses
from compiler.support.errors import UsageError
from compiler.support.lock import compile_lock, compile_lock_if_free
from compiler.support.quiet import silently
from compiler.support.structure import flatten
from compiler.support.torch_private import has_pre_hooks

TRAIN_MODE = "The model is in train mode. For inference, .eval() would be faster."
NOT_RUN = object()
_BUSY = "A call ran eagerly, because another thread was compiling. Such a call is compiled when it comes again."
_DEFERRED = "The model is compiled during its first call, and not on the example, because {}."
_TRAINING = (
    "The model is compiled for training: times and kernel counts are those of a forward and a backward pass. "
    "For inference, .eval() would be faster."
)


class Compilation:
    """A model and its specializations. The example is the call that was compiled first."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self.model, self.settings, self.uses = model, settings, Uses()
        # A `forward` that is put on the instance later wraps ours, and must not be called by it.
        self.own_forward = vars(model).get("forward") if isinstance(model, nn.Module) else model
        owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
        self.owner = owner if isinstance(owner, nn.Module) else None
        self.specializations: dict[Hashable, Specialization] = {}
        self.notes: dict[str, None] = {}
        self.example: Example | None = None
        self.example_key: Hashable = None
        self.torch_device = torch.device("cpu")
        self.breaks: list[Fallback] = []
        """Those that keep the example from being compiled before the first call."""
        self.on_prepared: Callable[[], None] = lambda: None
        """Called once the example is compiled."""
        self.around_compiling: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        """Context manager around on-demand compilation; shows progress."""
        self._lock = threading.Lock()

    @property
    def forward(self) -> Forward:
        """Looked up each time, since its class may be patched or reloaded."""
        return MethodType(type(self.model).forward, self.model) if self.own_forward is None else self.own_forward

    @property
    def has_own_call(self) -> bool:
        return type(self.model).__call__ is not nn.Module.__call__

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool) -> tuple[Hashable, Sequence[Tensor]]:
        key, tensors = call_key(args, kwargs, self.owner is not None and self.owner.training)
        return ("training", key) if trains else key, tensors

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compile for this example now, with no effect. If that cannot be done, the first call compiles."""
        reachable = Reachable(self.forward)
        check_ready(reachable, (args, kwargs))
        if isinstance(self.model, nn.Module) and (has_pre_hooks(self.model) or self.has_own_call):
            self.notes[_DEFERRED.format("a hook or its own __call__ may change the arguments")] = None
            return
        example = Example(args, kwargs, torch.is_grad_enabled() and is_trained(self.owner, self.forward))
        try:
            found = self._compile_ahead(example)
        except BadInputs as error:
            raise rejection(error.__cause__ or error, reachable, (args, kwargs)) from error.__cause__
        if found:
            self._adopt(example, self._key_of(example), found)

    def of_example(self) -> tuple[Example, Specialization]:
        """If its specialization was dropped, it is compiled again."""
        if (example := self.example) is None:
            raise UsageError("Nothing has been compiled yet. Call the model once, or pass example inputs.")
        if self.example_key not in self.specializations:
            self.specializations[self.example_key] = self._compile_ahead(example) or Specialization(
                Record(self.settings, self.uses), None, example.args, example.kwargs, self.torch_device
            )
        return example, self.specializations[self.example_key]

    def compile_on_demand(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor], trains: bool
    ) -> Any:
        """Gives `NOT_RUN`, unless the call has graph breaks. Then making it is what compiles it."""
        with self.around_compiling():
            example = Example(args, kwargs, trains)
            with compile_lock_if_free() as is_held:
                if not is_held:
                    self.notes[_BUSY] = None
                if not is_held or key in self.specializations:
                    return NOT_RUN
                try:
                    found, is_whole = self._specialize(example, self.example is None)
                except BadInputs:  # The eager call raises it again, as the user knows it.
                    return NOT_RUN
                self.specializations[key] = found
            result = NOT_RUN
            if not is_whole:
                try:
                    with found.record.as_first_call():
                        result = found.call(self.forward, args, kwargs, tensors)
                except BaseException:
                    self.specializations.pop(key, None)
                    raise
                found = self._whole_after_set_up(key, example) or found
            self._adopt(example, key, found)
            return result

    def _specialize(self, example: Example, for_any_grad_mode: bool) -> tuple[Specialization, bool]:
        return specialize(self.forward, example, self.settings, self.uses, for_any_grad_mode)

    def _key_of(self, example: Example) -> Hashable:
        return self.key(example.args, example.kwargs, example.trains)[0]

    def _compile_ahead(self, example: Example) -> Specialization | None:
        """Fragments can only be met by running the Python between them, which must then be known to be harmless."""
        forward, args, kwargs = self.forward, example.args, example.kwargs
        with compile_lock:
            found, is_whole = self._specialize(example, for_any_grad_mode=True)
            if is_whole:
                return found
            with example.modes():
                effects = find_effects(forward, args, kwargs)
                if error := error_of(forward, args, kwargs, effects):
                    raise BadInputs from error
                if effects.obstacle:
                    self.breaks = found.fallbacks
                    self.notes[_DEFERRED.format(effects.obstacle)] = None
                    return None
                with silently(), found.record.as_first_call():
                    found.call(forward, args, kwargs, flatten((args, kwargs))[1])
        return found

    def _whole_after_set_up(self, key: Hashable, example: Example) -> Specialization | None:
        """What broke the graph may have been a first call's one-time set-up."""
        with compile_lock_if_free() as is_held, contextlib.suppress(BadInputs):
            if is_held and self._key_of(example) == key:
                found, is_whole = self._specialize(example, self.example is None)
                return found if is_whole and found.runners else None
        return None

    def _adopt(self, example: Example, key: Hashable, found: Specialization) -> None:
        with self._lock:
            self.specializations[key] = found
            if self.example is not None:
                return
            if any(root.training for root in Reachable(self.forward).roots):
                self.notes[_TRAINING if example.trains else TRAIN_MODE] = None
            self.example, self.example_key, self.breaks, self.torch_device = example, key, [], found.torch_device
        self.on_prepared()
