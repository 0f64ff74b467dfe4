"""Compiles a model for each kind of call: ahead of time for an example, or on demand during a call."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from compiler.engine.settings import Fallback, Settings
from compiler.frontend.dynamo.capture import Forward
from compiler.frontend.dynamo.effects import find_effects
from compiler.frontend.dynamo.varying import Floats, Varying
from compiler.frontend.example import Example
from compiler.frontend.families import Family
from compiler.frontend.graph_call import Record
from compiler.frontend.graph_compiler import OVERGROWN
from compiler.frontend.key import call_key, is_trained
from compiler.frontend.kinds import Facts, difference, facts_of
from compiler.frontend.ledger import BAD_INPUTS, BUSY, Ledger, one_compilation, own_calls
from compiler.frontend.libraries import offloading_of, within_hook
from compiler.frontend.parameters import parameters_of
from compiler.frontend.ranges import calls_with_ones, check_range
from compiler.frontend.reachable import Reachable
from compiler.frontend.specialization import Specialization
from compiler.frontend.specializations import Specializations
from compiler.frontend.specializing import specialize
from compiler.frontend.spellings import Arguments, Spellings
from compiler.frontend.traced_call import TracedCall
from compiler.frontend.uses import Uses
from compiler.frontend.validation import check_ready, error_of, rejection
from compiler.support.errors import BadInputs, UsageError
from compiler.support.lock import compile_lock, compile_lock_if_free
from compiler.support.quiet import silently
from compiler.support.structure import NotRebuildableError, flatten
from compiler.support.torch_private import has_pre_hooks

TRAIN_MODE = "The model is in train mode. For inference, .eval() would be faster."
_BUSY = "A call ran eagerly, because another thread was compiling. Such a call is compiled when it comes again."
_DEFERRED = "The model is compiled during its first call, and not on the example, because {}."
_DEFERRED_RANGE = "The sizes of up_to are compiled during your calls, and not ahead, because {}."
_NO_RANGE = "The model could not be traced for a range of sizes, so each size is compiled when it recurs."
_GENERAL = " It was traced once for all such calls."
_TRAINING = "The model is compiled for training: times and kernel counts are those of a forward and a backward pass."


@dataclass(frozen=True)
class NotRun:
    """The call is still to be made. If it has no specialization by now, `reason` says why."""

    reason: str = "Its plan was dropped as soon as it was compiled."


def own_forward_of(model: nn.Module) -> Any:
    """None for its class's, which accelerate leaves on the instance when it removes a hook."""
    found = within_hook(model) or vars(model).get("forward")
    is_plain = isinstance(found, MethodType) and found.__func__ is type(model).forward and found.__self__ is model
    return None if is_plain else found


class Compilation:
    """A model and its specializations. The example is the call that was compiled first."""

    def __init__(self, model: Any, settings: Settings, whole: Compilation | None = None) -> None:
        """`whole` is that of a model which calls this one on its own, and whose report tells of both."""
        self.model, self.settings, self.uses = model, settings, Uses()
        # A `forward` that is put on the instance later wraps ours, and must not be called by it.
        self.own_forward = own_forward_of(model) if isinstance(model, nn.Module) else model
        owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
        self.owner = owner if isinstance(owner, nn.Module) else None
        self.specializations, self._floats = Specializations(settings.max_plans), Floats()
        self.ledger, self.spellings = Ledger(), Spellings()
        self.notes: dict[str, None] = {}
        self.example: Example | None = None
        self.example_key: Hashable = None
        self._example_training = False
        self.largest: Arguments | None = None
        """`up_to`, until the example is compiled."""
        self.largest_example: Example | None = None
        """A copy of `up_to` from then on, which a saved model's range is traced from."""
        self.torch_device = torch.device("cpu")
        self.breaks: list[Fallback] = []
        """Those that keep the example from being compiled before the first call."""
        self.on_prepared: Callable[[], None] = lambda: None
        """Called once the example is compiled."""
        self.around_compiling: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        """Context manager around on-demand compilation; shows progress."""
        self.parts: list[Compilation] = []
        self.steps: dict[Hashable, Specialization] = {}
        """Those of `generate()`."""
        self.is_generating = self.has_trained = False
        self.on_generating: Callable[[], None] = lambda: None
        """Called once a decoding step is compiled, and when a `generate()` ends."""
        self._lock = threading.Lock()
        if whole:
            self.uses, self.ledger, self.notes = whole.uses, whole.ledger, whole.notes
            self.around_compiling = whole.around_compiling
            whole.parts.append(self)

    @property
    def forward(self) -> Forward:
        """Looked up each time, since its class may be patched or reloaded."""
        return MethodType(type(self.model).forward, self.model) if self.own_forward is None else self.own_forward

    @property
    def has_own_forward(self) -> bool:
        """Whether the module's `forward` is still the compiled one, with at most accelerate's hook round it."""
        return own_forward_of(self.model) is self.own_forward

    @property
    def was_declined(self) -> bool:
        """Whether nothing of the example could be compiled."""
        found = self.specializations.static.get(self.example_key)
        return found is not None and not found.record.compiled and bool(found.fallbacks) and not found.was_slower

    @property
    def mode_left(self) -> str | None:
        """The example's mode, "train" or "eval", if the model is in the other one now."""
        if self.owner is None or self.example is None or self.owner.training == self._example_training:
            return None
        return "train" if self._example_training else "eval"

    @property
    def has_own_call(self) -> bool:
        return type(self.model).__call__ is not nn.Module.__call__

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        self.is_generating = True
        try:
            yield
        finally:
            self.is_generating = False
        self.on_generating()

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool) -> tuple[Hashable, Sequence[Tensor]]:
        key, tensors = call_key(args, kwargs, self.owner is not None and self.owner.training)
        return ("training", key) if trains else key, tensors

    def compiled_for(self, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool) -> Specialization | None:
        args, kwargs = self.spellings.respell(self.forward, args, kwargs)
        key, tensors = self.key(args, kwargs, trains)
        known, family = self.specializations, self.family_of(args, kwargs, trains)
        return known.static.get(key) or known.find_general(family, self.forward, args, kwargs, tensors, key)

    def family_of(self, args: tuple[Any, ...], kwargs: dict[str, Any], trains: bool) -> Family:
        return self.specializations.family_of(args, kwargs, self._is_in_train_mode, trains)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Compile for this example now, with no effect. If that cannot be done, the first call compiles."""
        reachable = Reachable(self.forward)
        if self.owner is not None and (within_hook(self.owner) or offloading_of(self.owner)):
            self.notes[_DEFERRED.format("a hook moves its weights or its inputs")] = None
            return
        check_ready(reachable, (args, kwargs))
        if isinstance(self.model, nn.Module) and (has_pre_hooks(self.model) or self.has_own_call):
            self.notes[_DEFERRED.format("a hook or its own __call__ may change the arguments")] = None
            return
        args, kwargs = self.spellings.respell(self.forward, args, kwargs)
        if self.largest:
            check_range((args, kwargs), self.spellings.respell(self.forward, *self.largest))
        example = Example(args, kwargs, torch.is_grad_enabled() and is_trained(self.owner, self.forward))
        try:
            found = self._compile_ahead(example, "The example.")
        except BadInputs as error:
            raise rejection(error.__cause__ or error, reachable, (args, kwargs)) from error.__cause__
        if found:
            self.specializations.add(key := self._key_of(example), found)
            self._adopt(example, key, found)

    def of_example(self) -> tuple[Example, Specialization]:
        """If its specialization was dropped, it is compiled again."""
        if (example := self.example) is None:
            raise UsageError("Nothing has been compiled yet. Call the model once, or pass example inputs.")
        if (found := self.specializations.static.get(self.example_key)) is None:
            found = self._compile_ahead(example, "The example's plan had been dropped.") or Specialization(
                Record(self.settings, self.uses, self.ledger), None, example.args, example.kwargs, self.torch_device
            )
            self.specializations.add(self.example_key, found)
        return example, found

    def compile_on_demand(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor], trains: bool
    ) -> Any:
        """Gives a `NotRun`, unless the call has graph breaks. Then making it is what compiles it."""
        with self.around_compiling():
            example, began = Example(args, kwargs, trains), time.perf_counter()
            with compile_lock_if_free() as is_held:
                if not is_held:
                    self.notes[_BUSY] = None
                if not is_held or key in self.specializations.static or key in self.specializations.routes:
                    return NotRun(BUSY)
                known = [each.facts for each in self.specializations.all if each.facts]
                family = self.family_of(args, kwargs, trains) if self.example else None
                try:
                    found, is_whole = self._specialize(example, self.example is None, family)
                except BadInputs:  # The eager call raises it again, as the user knows it.
                    return NotRun(BAD_INPUTS)
                facts, general = found.facts, self._add(key, found, is_whole, family, tensors)
            result = NotRun()
            if not is_whole:
                try:
                    with one_compilation(), found.record.as_first_call():
                        result = found.call(self.forward, args, kwargs, tensors, key)
                except BaseException:
                    self.specializations.drop(found)
                    raise
                if whole := self._whole_after_set_up(key, example, family):
                    self.specializations.drop(found)
                    found, general = whole, self._add(key, whole, True, family, tensors)
            reason = difference(facts, known) if known else "The first call."
            self.ledger.compiled(reason + _GENERAL * general, found.inputs, time.perf_counter() - began)
            self._adopt(example, key, found)
            return result

    @property
    def _is_in_train_mode(self) -> bool:
        """`key` spells this out, since every call pays for it."""
        return self.owner is not None and self.owner.training

    def _specialize(
        self, example: Example, for_any_grad_mode: bool, family: Family | None = None
    ) -> tuple[Specialization, bool]:
        """With a `family`, what varies within it is symbolic."""
        varying = family.varying(self._floats) if family else Varying(self._floats)
        with own_calls(), one_compilation():
            found, is_whole = specialize(
                self.forward, example, self.settings, self.uses, self.ledger, for_any_grad_mode, varying
            )
        if varying.is_partly_fixed:
            self.notes[OVERGROWN] = None
        found.facts = self._facts_of(example)
        return found, is_whole

    def _add(
        self, key: Hashable, found: Specialization, is_whole: bool, family: Family | None, tensors: Sequence[Tensor]
    ) -> bool:
        """Whether it is a general one."""
        is_general = family is not None and family.varies and (found.sized is not None or not is_whole)
        if family:
            family.is_rigid |= family.varies and not (is_general or family.has_only_ones(tensors))
            family.may_be_whole = is_whole
        self.specializations.add(key, found, family if is_general else None)
        if is_general and self.settings.executor != "interpreter":
            gc.collect()  # One is due after a trace. Set off later by a plan in the background, it would stall a call.
        return is_general

    def _prepare_range(self, example: Example) -> None:
        """For `up_to`, and for sizes that are marked as dynamic."""
        args, kwargs = example.args, example.kwargs
        with example.modes():
            family = self.family_of(args, kwargs, example.trains)
            self.specializations.observe(family, self.example_key, args, kwargs)
        family.may_be_whole = not self.of_example()[1].has_breaks
        if self.largest is None:
            if family.is_marked and family.may_be_whole:
                self._compile_range(family, example.like(args, kwargs), "A size is marked as dynamic.", False)
            return
        largest, self.largest = self.spellings.respell(self.forward, *self.largest), None
        check_range((args, kwargs), largest)
        self.largest_example = example.like(*largest)
        try:
            self._compile_range(family, self.largest_example, "The range that up_to gives.", True)
        except BadInputs as error:
            raise rejection(error.__cause__ or error, Reachable(self.forward), largest) from error.__cause__
        with contextlib.suppress(NotRebuildableError):
            for call in calls_with_ones((args, kwargs), largest) if family.general else ():
                with contextlib.suppress(BadInputs):
                    self._compile_range(family, example.like(*call), "Sizes of 1 take another way in the model.", True)

    def _compile_range(self, family: Family, call: Example, reason: str, is_promised: bool) -> None:
        began, known = time.perf_counter(), self.specializations
        with call.modes():
            key, tensors = self.key(call.args, call.kwargs, call.trains)
            if served := known.find_general(family, self.forward, call.args, call.kwargs, tensors, key):
                if isinstance(served.run, TracedCall):
                    served.run.promise(self.forward, call.args, call.kwargs)
                return
        known.observe(family, None, call.args, call.kwargs)
        family.is_promised = is_promised
        try:
            with own_calls(), one_compilation():
                found = self._compile_without_effect(call, family) if family.varies else None
        finally:
            family.is_promised = False
        if found is None:
            return
        found.record.promises = False
        self._add(key, found, not found.has_breaks, family, tensors)
        if family.is_rigid:
            self.notes[_NO_RANGE] = None
        self.ledger.compiled(reason, found.inputs, time.perf_counter() - began)

    def _facts_of(self, example: Example) -> Facts:
        names = parameters_of(self.forward).positional
        with example.modes():
            return facts_of(example.args, example.kwargs, names, self._is_in_train_mode, example.trains)

    def _key_of(self, example: Example) -> Hashable:
        return self.key(example.args, example.kwargs, example.trains)[0]

    def _compile_ahead(self, example: Example, reason: str) -> Specialization | None:
        began = time.perf_counter()
        with own_calls(), one_compilation():
            found = self._compile_without_effect(example)
        if found:
            self.ledger.compiled(reason, found.inputs, time.perf_counter() - began)
        return found

    def _compile_without_effect(self, example: Example, family: Family | None = None) -> Specialization | None:
        """Fragments can only be met by running the Python between them, which must then be known to be harmless."""
        forward, args, kwargs = self.forward, example.args, example.kwargs
        with compile_lock:
            found, is_whole = self._specialize(example, True, family)
            if is_whole:
                return found
            with example.modes():
                effects = find_effects(forward, args, kwargs)
                if error := error_of(forward, args, kwargs, effects):
                    raise BadInputs from error
                if effects.obstacle:
                    self.breaks = found.fallbacks
                    self.notes[(_DEFERRED_RANGE if family else _DEFERRED).format(effects.obstacle)] = None
                    return None
                with silently(), found.record.as_first_call():
                    found.call(forward, args, kwargs, flatten((args, kwargs))[1])
        return found

    def _whole_after_set_up(self, key: Hashable, example: Example, family: Family | None) -> Specialization | None:
        """What broke the graph may have been a first call's one-time set-up."""
        with compile_lock_if_free() as is_held, contextlib.suppress(BadInputs):
            if is_held and self._key_of(example) == key:
                found, is_whole = self._specialize(example, self.example is None, family)
                return found if is_whole and found.runners else None
        return None

    def _adopt(self, example: Example, key: Hashable, found: Specialization) -> None:
        with self._lock:
            if self.example is not None:
                return
            roots = Reachable(self.forward).roots if self.owner is None else [self.owner]
            if any(root.training for root in roots):
                self.notes[_TRAINING if example.trains else TRAIN_MODE] = None
            self.example, self.example_key, self.breaks, self.torch_device = example, key, [], found.torch_device
            self._example_training = self._is_in_train_mode
        self._prepare_range(example)
        self.on_prepared()
