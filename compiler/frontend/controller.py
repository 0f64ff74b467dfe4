"""Sends each call to the model as compiled for it, and compiles the kinds of call that are due."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from compiler.engine.graph_runner import BadInputs
from compiler.engine.program import Program
from compiler.engine.settings import Fallback, PlanSummary, Settings
from compiler.engine.timed_calls import TimedCalls, graph_calls
from compiler.frontend.dynamo.effects import find_effects
from compiler.frontend.example import Example
from compiler.frontend.key import call_key, is_trained
from compiler.frontend.reachable import Reachable
from compiler.frontend.recompile_policy import Admission
from compiler.frontend.specialization import Specialization
from compiler.frontend.validation import check_ready, error_of, is_uninitialized, rejection
from compiler.frontend.watch import Uses
from compiler.ir.device import main_device
from compiler.runtime.cuda_graph import is_capturing
from compiler.support.draws import private_draws
from compiler.support.errors import UsageError
from compiler.support.lock import compile_lock, compile_lock_if_free
from compiler.support.quiet import silently
from compiler.support.structure import flatten, tensors_in
from compiler.support.torch_private import (
    has_global_hooks,
    has_hooks,
    has_pre_hooks,
    has_saved_tensor_hooks,
    is_observed,
)
from compiler.verify.accuracy import Verdict

CHECKPOINTED = (
    "A training call ran eagerly because it was made under checkpoint() or other saved-tensor hooks. "
    "Compile the module that calls checkpoint() instead."
)
_BUSY = "A call ran eagerly, because another thread was compiling. Such a call is compiled when it comes again."
_CAPTURING = "A call within the capture of a CUDA graph ran eagerly. Make such a call beforehand, to have it compiled."
_DEFERRED = "The model is compiled during its first call, and not on the example, because {}."
_TRAIN_MODE = "The model is in train mode. For inference, .eval() would be faster."
_TRAINING = (
    "The model is compiled for training: times and kernel counts are those of a forward and a backward pass. "
    "For inference, .eval() would be faster."
)

# Not `is_compiling`, which also holds while another thread compiles.
_is_traced_by_dynamo, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled


class Controller:
    """The example is the call that was compiled first. Reports, tuning and saving are about that one."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self.model, self.settings = model, settings
        # A `forward` that is put on the instance later wraps ours, and must not be called by it.
        self.own_forward = vars(model).get("forward") if isinstance(model, nn.Module) else model
        self.compiled: Callable[..., Any] = model
        """What the user calls. `compile_model` sets it."""
        self.torch_device = torch.device("cpu")
        self.uses = Uses()
        self.report: Any = None
        """Only kept here: `autotune` writes it, and sets the callbacks below."""
        self.on_prepared: Callable[[], None] = lambda: None
        self.around_compiling: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        """Context manager around on-demand compilation; shows progress."""
        self.on_copied: Callable[[Controller], None] = lambda copy: None
        """Given the controller of each deep copy, which compiles at its own first call."""
        self.save: Callable[[Controller, Any], None]
        owner = getattr(model, "__self__", model)
        self._owner = model if isinstance(model, nn.Module) else owner if isinstance(owner, nn.Module) else None
        self._specializations: dict[Hashable, Specialization] = {}
        self._notes: dict[str, None] = {}
        self._admission = Admission(settings, self._notes.setdefault)
        self._lock = threading.RLock()
        self._example: Example | None = None
        self._example_key: Hashable = None
        self._breaks: list[Fallback] = []
        """Those that keep the example from being compiled before the first call."""

    @property
    def forward(self) -> Callable[..., Any]:
        """Looked up each time, since its class may be patched or reloaded."""
        return MethodType(type(self.model).forward, self.model) if self.own_forward is None else self.own_forward

    @property
    def prepared(self) -> bool:
        return self._example is not None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_traced_by_dynamo():
            if self.own_forward is None:
                return type(self.model).forward(self.model, *args, **kwargs)
            return self.own_forward(*args, **kwargs)
        forward = self.forward
        trains = _is_grad_enabled() and is_trained(self._owner, forward)
        if is_observed() or (trains and has_saved_tensor_hooks() and not self._notes.setdefault(CHECKPOINTED)):
            self.uses.count += 1
            return forward(*args, **kwargs)
        key, tensors = self._key(args, kwargs, trains)
        if (found := self._specializations.get(key)) is None:
            return self._call_new_kind(key, args, kwargs, tensors, trains)
        return found.call(forward, args, kwargs, tensors)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compile for this example now, with no effect. If that cannot be done, the first call compiles."""
        forward = self.forward
        reachable = Reachable(forward)
        check_ready(reachable, (args, kwargs))
        if isinstance(self.model, nn.Module) and (has_pre_hooks(self.model) or self._has_own_call):
            self._notes[_DEFERRED.format("a hook or its own __call__ may change the arguments")] = None
            return
        example = Example(args, kwargs, _is_grad_enabled() and is_trained(self._owner, forward))
        with compile_lock:
            try:
                found = self._compile_ahead(example)
            except BadInputs as error:
                raise rejection(error.__cause__ or error, reachable, (args, kwargs)) from error.__cause__
        if found:
            self._adopt(example, self._key(example.args, example.kwargs, example.trains)[0], found)

    @property
    def programs(self) -> list[Program]:
        """Those that one call on the example runs, in order."""
        found = self._specializations.get(self._example_key)
        return found.programs if found else []

    @property
    def verdict(self) -> Verdict | None:
        found = self._specializations.get(self._example_key)
        return found.verdict if found else None

    @property
    def fallbacks(self) -> list[Fallback]:
        records = [found.record for found in list(self._specializations.values())]
        return list(dict.fromkeys([*self._breaks, *(fallback for record in records for fallback in record.fallbacks)]))

    @property
    def plans(self) -> list[PlanSummary]:
        return [found.summary for found in list(self._specializations.values())]

    @property
    def later_programs(self) -> list[Program]:
        """Those that the example does not run."""
        first = self.programs
        every = [program for found in list(self._specializations.values()) for program in found.all_programs]
        return [program for program in every if program not in first]

    @property
    def notes(self) -> list[str]:
        records = [found.record for found in list(self._specializations.values())]
        return list(dict.fromkeys([*self._notes, *(note for record in records for note in record.notes)]))

    def add_note(self, note: str) -> None:
        self._notes[note] = None

    def is_compiled_for(self, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool) -> bool:
        return self._key(args, kwargs, trains)[0] in self._specializations

    def check(self) -> Verdict:
        """Compare the compiled graphs with eager again. A wrong answer is only reported."""
        return self._prepared()[1].check_again(self.forward)

    @contextlib.contextmanager
    def on_example(self) -> Iterator[tuple[Example, Specialization, int]]:
        """Under the example's modes: it, what it was compiled to, and how many other kinds of call were."""
        example, found = self._prepared()
        with compile_lock, example.modes():
            yield example, found, len(self._specializations) - 1

    @contextlib.contextmanager
    def trial_calls(self) -> Iterator[TimedCalls]:
        """An eager and a compiled call for timing: the user's own if that has no effect, and else its graphs'."""
        example, found = self._prepared()
        with compile_lock:
            obstacle = "a backward pass would fire its hooks" if example.trains else None
            obstacle = obstacle or found.effects(self.forward, example).obstacle
        with private_draws(), example.modes(), silently():
            if obstacle:
                yield graph_calls(found.runners, obstacle)
                return
            is_bare = not isinstance(self.model, nn.Module) or not (
                has_hooks(self.model) or has_global_hooks() or self._has_own_call
            )
            eager, compiled = (self.model, self.compiled) if is_bare else (self.forward, self._call_forward)
            args, kwargs = example.args, example.kwargs
            yield TimedCalls(functools.partial(eager, *args, **kwargs), functools.partial(compiled, *args, **kwargs))

    def prefer_eager(self, reason: str) -> None:
        self._prepared()[1].use_eager()
        self._notes[reason] = None

    def forget_eager(self, reason: str) -> None:
        """Undoes `prefer_eager`. The next check compiles the example again."""
        del self._notes[reason], self._specializations[self._example_key]

    def refresh(self) -> None:
        """Have the next call of a frozen model check everything, and take in the weights' values."""
        self.uses.count += 1

    @property
    def _has_own_call(self) -> bool:
        return type(self.model).__call__ is not nn.Module.__call__

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool) -> tuple[Hashable, Sequence[Tensor]]:
        key, tensors = call_key(args, kwargs, self._owner is not None and self._owner.training)
        return ("training", key) if trains else key, tensors

    def _call_forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def _prepared(self) -> tuple[Example, Specialization]:
        if self._example is None:
            raise UsageError("Nothing has been compiled yet. Call the model once, or pass example inputs.")
        if self._example_key not in self._specializations:
            with compile_lock:
                found = self._compile_ahead(self._example)
            self._specializations[self._example_key] = found or Specialization(self.settings, self.uses, self._example)
        return self._example, self._specializations[self._example_key]

    def _compile_ahead(self, example: Example) -> Specialization | None:
        """Fragments can only be met by running the Python between them, which must then be known to be harmless."""
        forward, found = self.forward, Specialization(self.settings, self.uses, example)
        if found.compile_whole(forward, example, for_any_grad_mode=True):
            return found
        with example.modes():
            effects = find_effects(forward, example.args, example.kwargs)
            if error := error_of(forward, example.args, example.kwargs, effects):
                raise BadInputs from error
            if effects.obstacle:
                self._breaks = found.record.fallbacks
                self._notes[_DEFERRED.format(effects.obstacle)] = None
                return None
            with silently(), found.compiling_fragments():
                found.call(forward, example.args, example.kwargs, flatten((example.args, example.kwargs))[1])
        return found

    def _call_new_kind(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor], trains: bool
    ) -> Any:
        if self._is_due(key, trains):
            with self.around_compiling():
                example = Example(args, kwargs, trains)
                found, is_whole = self._compile_on_demand(key, example)
                if found and not is_whole:
                    return self._call_in_fragments(key, example, found, (args, kwargs, tensors))
                if found:
                    self._adopt(example, key, found)
            if found := self._specializations.get(key):
                return found.call(self.forward, args, kwargs, tensors)
        self.uses.count += 1
        result = self.forward(*args, **kwargs)
        with self._lock:
            self._admission.review(key, tensors, (args, kwargs))
        return result

    def _compile_on_demand(self, key: Hashable, example: Example) -> tuple[Specialization | None, bool]:
        """None means that this call runs eagerly. The flag tells whether it is one graph."""
        with compile_lock_if_free() as is_held:
            if not is_held:
                self._notes[_BUSY] = None
            if not is_held or key in self._specializations:
                return None, False
            found = Specialization(self.settings, self.uses, example)
            try:
                is_whole = found.compile_whole(self.forward, example, for_any_grad_mode=not self.prepared)
            except BadInputs:  # The eager call raises it again, as the user knows it.
                return None, False
            self._specializations[key] = found
            return found, is_whole

    def _call_in_fragments(self, key: Hashable, example: Example, found: Specialization, call: Any) -> Any:
        """The user's own call compiles each graph as it meets it."""
        try:
            with found.compiling_fragments():
                result = found.call(self.forward, *call)
        except BaseException:
            self._specializations.pop(key, None)
            raise
        # What broke the graph may have been a first call's set-up.
        if self._key(example.args, example.kwargs, example.trains)[0] == key:
            with compile_lock_if_free() as is_held, contextlib.suppress(BadInputs):
                whole = Specialization(self.settings, self.uses, example)
                if is_held and whole.compile_whole(self.forward, example, not self.prepared) and whole.runners:
                    found = whole
        self._adopt(example, key, found)
        return result

    def _is_due(self, key: Hashable, trains: bool) -> bool:
        if is_capturing():
            self._notes[_CAPTURING] = None
            return False
        if self.prepared:
            if self._owner is not None and self._owner.training and not (self._example and self._example.trains):
                self._notes[_TRAIN_MODE] = None
            with self._lock:
                if not self._admission.admits(key, len(self._specializations), self.torch_device if trains else None):
                    return False
        return not is_uninitialized(Reachable(self.forward))

    def _adopt(self, example: Example, key: Hashable, found: Specialization) -> None:
        with self._lock:
            self._specializations[key] = found
            self._admission.forget(key)
            if self.prepared:
                return
            reachable = Reachable(self.forward)
            if any(root.training for root in reachable.roots):
                self._notes[_TRAINING if example.trains else _TRAIN_MODE] = None
            self.torch_device = main_device([*tensors_in((example.args, example.kwargs)), *reachable.tensors])
            self._example, self._example_key, self._breaks = example, key, []
        self.on_prepared()
