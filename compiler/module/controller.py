"""Sends each call to the model as compiled for it, and compiles the kinds of call that are due."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compiler.accuracy import Verdict
from compiler.capture.lock import compile_lock, compile_lock_if_free
from compiler.capture.structure import tensors_in
from compiler.device import main_device
from compiler.errors import UsageError
from compiler.module.admission import Admission
from compiler.module.check import Baseline
from compiler.module.conversions import Conversions, settled_baseline
from compiler.module.eager_calls import EagerCalls
from compiler.module.example import Example, as_forward_sees
from compiler.module.key import call_key
from compiler.module.reachable import Reachable
from compiler.module.specialization import Specialization
from compiler.module.timed_calls import TimedCalls, repeatable
from compiler.module.training import CHECKPOINTED, baseline_of, is_trained
from compiler.module.validation import check_ready, is_uninitialized, rejection
from compiler.program import Program
from compiler.settings import Fallback, PlanSummary, Settings
from compiler.torch_private import has_saved_tensor_hooks, is_observed

_BUSY = "A call ran eagerly, because another thread was compiling. Such a call is compiled when it comes again."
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
        self.forward: Callable[..., Any] = model.forward if isinstance(model, nn.Module) else model
        self.compiled: Callable[..., Any] = model
        """What the user calls. `compile_model` sets it."""
        self.torch_device = torch.device("cpu")
        self.prepared = False
        self.needs_refresh = False
        """Set when the weights are changed through the compiled model itself."""
        self.report: Any = None
        """Only kept here: `autotune` writes it, and sets the three callbacks below."""
        self.on_prepared: Callable[[], None] = lambda: None
        self.around_compiling: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        """Entered while a call of the user's waits for its compilation."""
        self.on_copied: Callable[[Controller], None] = lambda copy: None
        """Given the controller of each deep copy, which compiles at its own first call."""
        owner = getattr(self.forward, "__self__", model)
        self._owner = model if isinstance(model, nn.Module) else owner if isinstance(owner, nn.Module) else None
        self._specializations: dict[Hashable, Specialization] = {}
        self._notes: dict[str, None] = {}
        self._admission = Admission(settings, self._notes.setdefault)
        self._lock = threading.RLock()
        self._eager_calls = EagerCalls()
        self._example: Example | None = None
        self._given: Example | None = None
        """The example as the user passed it, before the model's own pre-hooks."""
        self._example_key: Hashable = None
        self._conversions: Conversions | None = None
        """What the user's first call like the example has yet to do to the model."""

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _is_traced_by_dynamo() or is_observed():
            return self.forward(*args, **kwargs)
        if trains := _is_grad_enabled() and is_trained(self._owner, self.forward):
            self.needs_refresh = self.settings.freeze  # An optimiser's step follows.
        elif self.needs_refresh:
            self.refresh()
        if trains and has_saved_tensor_hooks():
            self._notes[CHECKPOINTED] = None
            return self.forward(*args, **kwargs)
        key, tensors = self._key(args, kwargs, trains)
        if (conversions := self._conversions) and key == self._example_key:
            conversions.make()
            self._conversions = None
        if (found := self._specializations.get(key)) is None:
            if self._eager_calls.includes_this_thread:
                return self.forward(*args, **kwargs)
            with self._lock:
                if (found := self._meet(key, args, kwargs, trains)) is None:
                    self._eager_calls.begin()
            if found is None:
                return self._call_eagerly(key, args, kwargs, tensors)
        if _is_grad_enabled():
            return found.call_with_gradients(args, kwargs, tensors)
        return found.call(args, kwargs, tensors)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compile for this example now. The model, the inputs and the random state stay as they were."""
        reachable = Reachable(self.forward)
        check_ready(reachable, (args, kwargs))
        self.settings.on_phase("eager")
        with self._lock, compile_lock:
            given = Example(args, kwargs, _is_grad_enabled() and is_trained(self._owner, self.forward))
            try:
                args, kwargs = as_forward_sees(self.model, given.args, given.kwargs)
                example = given if args is given.args else Example(args, kwargs, given.trains)
                baseline, self._conversions = settled_baseline(self.forward, example)
            except Exception as error:
                raise rejection(error, reachable, (args, kwargs)) from error
            with self._converted():
                self._adopt(example, baseline, given)
        del baseline
        self.on_prepared()

    @property
    def programs(self) -> list[Program]:
        """Those that one call on the example runs, in order."""
        found = self._specializations.get(self._example_key)
        return list(found.programs) if found else []

    @property
    def verdict(self) -> Verdict | None:
        found = self._specializations.get(self._example_key)
        return found.verdict if found else None

    @property
    def fallbacks(self) -> list[Fallback]:
        records = [found.record for found in list(self._specializations.values())]
        return list(dict.fromkeys(fallback for record in records for fallback in record.fallbacks))

    @property
    def plans(self) -> list[PlanSummary]:
        return [found.summary for found in list(self._specializations.values())]

    @property
    def later_programs(self) -> list[Program]:
        """Those of other kinds of call than the example's."""
        others = [found for key, found in list(self._specializations.items()) if key != self._example_key]
        return [program for found in others for program in found.programs]

    @property
    def notes(self) -> list[str]:
        records = [found.record for found in list(self._specializations.values())]
        return list(dict.fromkeys([*self._notes, *(note for record in records for note in record.notes)]))

    def is_compiled_for(self, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool) -> bool:
        return self._key(args, kwargs, trains)[0] in self._specializations

    def check(self) -> Verdict:
        """Compare the whole model with eager on the example, again. A wrong answer is only reported."""
        with self.on_example() as (example, found, _):
            return found.check_again(example)

    @contextlib.contextmanager
    def on_example(self) -> Iterator[tuple[Example, Specialization, int]]:
        """Under the example's modes: it, what it was compiled to, and how many other kinds of call were."""
        example, found = self._prepared()
        with self._lock, compile_lock, example.modes(), self._converted():
            yield example, found, len(self._specializations) - 1

    @contextlib.contextmanager
    def trial_calls(self) -> Iterator[TimedCalls]:
        """An eager and a compiled call on the example, as a user would make them, for timing."""
        example, _ = self._prepared()
        eager, compiled = (self.model, self.compiled) if self._given else (self.forward, self._call_forward)
        with (
            example.modes(),
            self._converted(),
            repeatable(self.model, eager, compiled, self._given or example) as calls,
        ):
            yield calls

    def prefer_eager(self, reason: str) -> None:
        self._prepared()[1].use_eager()
        self._notes[reason] = None

    def forget_eager(self, reason: str) -> None:
        """Undoes `prefer_eager`. The next check compiles the example again."""
        del self._notes[reason], self._specializations[self._example_key]

    def refresh(self) -> None:
        """Take in a frozen model's new weights. If more than their values changed, the next call compiles."""
        with self._lock, torch.inference_mode(False), torch.no_grad(), self._converted():
            for key, found in list(self._specializations.items()):
                if not found.refresh():
                    del self._specializations[key]
                    self._admission.admit_next(key)
            self.needs_refresh = False

    @contextlib.contextmanager
    def _converted(self) -> Iterator[None]:
        """The model as it was compiled, if the user's first call has yet to convert it."""
        conversions, self._conversions = self._conversions, None
        try:
            if conversions:
                conversions.make()
            yield
        finally:
            if conversions:
                conversions.undo()
                self._conversions = conversions

    def _key(self, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool) -> tuple[Hashable, Sequence[Tensor]]:
        key, tensors = call_key(args, kwargs, self._owner is not None and self._owner.training)
        return ("training", key) if trains else key, tensors

    def _call_forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def _prepared(self) -> tuple[Example, Specialization]:
        if self._example is None:
            raise UsageError("Nothing has been compiled yet. Call the model once, or pass example inputs.")
        if self._example_key not in self._specializations:
            with self._lock, compile_lock, self._example.modes(), self._converted():
                self._compile(self._example_key, self._example, baseline_of(self.forward, self._example))
        return self._example, self._specializations[self._example_key]

    def _meet(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool
    ) -> Specialization | None:
        """A kind of call that has not been compiled. None means that it runs eagerly this time."""
        if key in self._specializations or (self.prepared and not self._is_due(key, trains)):
            return self._specializations.get(key)
        if is_uninitialized(Reachable(self.forward)):
            return None
        self._eager_calls.wait()
        with self.around_compiling():
            return self._compile_call(key, args, kwargs, trains)

    def _compile_call(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool
    ) -> Specialization | None:
        with compile_lock_if_free() as is_held:
            if not is_held:
                self._notes[_BUSY] = None
                return None
            self.settings.on_phase("eager")
            example = Example(args, kwargs, trains)
            try:
                baseline, _ = settled_baseline(self.forward, example)
            except Exception:  # The eager call raises it again, as the user knows it.
                return None
            if self.prepared:
                return self._compile(key, example, baseline)
            self._adopt(example, baseline, given=None)
        del baseline
        self.on_prepared()
        return self._specializations.get(key)

    def _call_eagerly(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor]
    ) -> Any:
        try:
            result = self.forward(*args, **kwargs)
        finally:
            self._eager_calls.end()
        with self._lock:
            self._admission.review(key, tensors, (args, kwargs))
        return result

    def _is_due(self, key: Hashable, trains: bool) -> bool:
        if self._owner is not None and self._owner.training and not (self._example and self._example.trains):
            self._notes[_TRAIN_MODE] = None
        return self._admission.admits(key, len(self._specializations), self.torch_device if trains else None)

    def _adopt(self, example: Example, baseline: Baseline, given: Example | None) -> None:
        reachable = Reachable(self.forward)
        if any(root.training for root in reachable.roots):
            self._notes[_TRAINING if example.trains else _TRAIN_MODE] = None
        self.torch_device = main_device([*tensors_in((example.args, example.kwargs)), *reachable.tensors])
        key, _ = self._key(example.args, example.kwargs, example.trains)
        self._compile(key, example, baseline)
        self._example, self._given, self._example_key, self.prepared = example, given, key, True

    def _compile(self, key: Hashable, example: Example, baseline: Baseline) -> Specialization:
        found = Specialization(self.forward, self.settings)
        found.compile(example, baseline)
        self._specializations[key] = found
        self._admission.forget(key)
        return found
