"""Makes a call through Dynamo, with each graph replaced by its compiled form. A frozen model takes a shortcut."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiler.frontend.dynamo.capture import DynamoCapture, Forward
from compiler.frontend.dynamo.rules_private import Rules
from compiler.frontend.dynamo.varying import Varying, has_attributes
from compiler.frontend.graph_call import Record
from compiler.frontend.graph_compiler import NOT_FROZEN, GraphCompiler
from compiler.frontend.ledger import RunEagerly, this_thread
from compiler.frontend.shortcut import STALE, Shortcut, SizedShortcut, Wiring
from compiler.frontend.sized_call import SizedCall
from compiler.support.errors import OutdatedError
from compiler.support.structure import NotRebuildableError, builder, containers_in, flatten, has_numbers

_REFOLD_COST = 8  # Folding the weights again costs about as much as freezing saves in that many calls.
_MOST_LOSS = 14 * _REFOLD_COST
_is_grad_enabled = torch.is_grad_enabled


class TracedCall:
    """A `Specialization`'s `run`. A literal trace answers `is_compiling()` and runs NumPy as eager does."""

    def __init__(self, forward: Forward, record: Record, trains: bool, is_literal: bool, varying: Varying) -> None:
        self._record, self._ledger, self._trains = record, record.ledger, trains
        self._varying = varying
        self._start(forward, is_literal)

    def __call__(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor], key: Hashable
    ) -> Any:
        record = self._record
        if not record.settings.freeze:
            record.uses.count += 1
            return self._ledger.run_graphs(tensors, record.why_not_compiled, self.capture, forward, args, kwargs)
        self._calls += 1
        mode = _mode(tensors) if self._is_modal or _is_grad_enabled() else None
        shortcut = self._shortcuts.get(mode)
        if shortcut is not None and (result := shortcut(tensors, key)) is not STALE:
            self._ledger.compiled_calls += this_thread.counts
            return result
        is_new = isinstance(shortcut, SizedShortcut) and not shortcut.has(key)
        if is_new and self.serves(forward, args, kwargs, tensors, key) and shortcut.has(key):  # type: ignore[union-attr]
            return self(forward, args, kwargs, tensors, key)
        return self._ledger.run_graphs(
            tensors, record.why_not_compiled, self._guarded, forward, args, kwargs, mode, key
        )

    def serves(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor], key: Hashable
    ) -> bool:
        """Whether a call of a new kind is one graph that has been traced already."""
        shortcut = self._shortcuts.get(_mode(tensors) if self._is_modal or _is_grad_enabled() else None)
        shortcut = shortcut if isinstance(shortcut, SizedShortcut) and _are_plain(tensors) else None
        if shortcut and shortcut.admit_by_sizes(key, tensors):
            return True
        peek = self.capture.match(forward, args, kwargs)
        if peek is None or not isinstance(sized := peek.graph, SizedCall):
            return False
        if not sized.accepts(inputs := sized.sized.boxed(peek.tensors)):
            return False
        if shortcut and shortcut.sized is sized:
            shortcut.admit(key, tensors, inputs)
        return True

    def promise(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Have a plan for the sizes of a call that it `serves`, and for all smaller ones."""
        if (peek := self.capture.match(forward, args, kwargs)) and isinstance(sized := peek.graph, SizedCall):
            values = sized.sized.symbols.read(inputs := sized.sized.boxed(peek.tensors))
            if not any(each.is_promised and each.serves(values) for each in sized.cache.entries.values()):
                sized.promise(values, inputs)

    def _guarded(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Hashable, key: Hashable
    ) -> Any:
        """A frozen model's call that has no shortcut, or a stale one."""
        record = self._record
        if self._is_freezing_a_loss():
            record.add_note(note := NOT_FROZEN.format("it is used or changed between most of them"))
            this_thread.outcome.cause = note
            record.settings = replace(record.settings, freeze=False)
            self._start(forward, is_literal=False)
            with record.as_first_call():
                return self.capture(forward, args, kwargs)
        if self._shortcuts.get(mode) is not None or mode not in self._shortcuts:
            self._shortcuts[mode] = self._find_shortcut(forward, args, kwargs, mode is not None, key)
            if mode is None and self._is_modal:  # It has just turned out. Left to the next call, it would be timed.
                mode = _mode(flatten((args, kwargs))[1])
                self._shortcuts[mode] = self._find_shortcut(forward, args, kwargs, True, key)
        runs, versions = record.frozen_runs, self.capture.versions
        try:
            return self.capture(forward, args, kwargs)
        except RunEagerly:
            runs = -1  # Whoever makes the eager call knows better.
            raise
        finally:
            record.uses.count += record.frozen_runs == runs  # The call may have edited the weights unseen.
            if self.capture.versions != versions:
                self._shortcuts.pop(mode, None)

    def _start(self, forward: Forward, is_literal: bool) -> None:
        record = self._record
        record.first_call, record.compiled, record.buckets = [], [], {}
        self.compiler = GraphCompiler(forward, record, self._trains, self._varying.is_steady)
        rules = functools.partial(
            Rules,
            tells_compiling=not is_literal,
            traces_numpy=not is_literal,
            any_grad_mode=not self._trains,
            fast_paths=not record.settings.freeze,
        )
        defers = "whole_step" not in record.settings.disable
        self.capture = DynamoCapture(self.compiler, rules, self._trains, self._varying, defers)
        self._shortcuts: dict[Hashable, Shortcut | SizedShortcut | None] = {}
        self._is_modal, self._calls, self._loss = False, 0, 0

    def _is_freezing_a_loss(self) -> bool:
        """Of late: many quiet calls long ago must not pay for a model that now changes all the time."""
        self._loss = max(0, self._loss + _REFOLD_COST * self._record.refolds - self._calls)
        self._calls = self._record.refolds = 0
        return self._loss >= _MOST_LOSS

    def _find_shortcut(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], is_modal: bool, key: Hashable
    ) -> Shortcut | SizedShortcut | None:
        structure, tensors = flatten((args, kwargs))
        if not _are_plain(tensors):
            return None
        try:
            # Other objects on the same memory, in case the model itself holds one of this call's tensors.
            given = [each.detach().requires_grad_(each.requires_grad) for each in tensors]
            for alias, tensor in zip(given, tensors, strict=True):
                vars(alias).update(vars(tensor))
            args, kwargs = builder(structure)(given)
            peek = self.capture.peek(forward, args, kwargs)
            if peek is None or peek.outputs is None or not (peek.graph.runner and peek.graph.runner.settings.freeze):
                return None
            if peek.graph.trace.reads_grad_mode and not is_modal:
                self._is_modal = True
                return None
            # What a second call returns too is the model's or the caller's. That is far quicker than to walk the model.
            again = (self.capture.match(forward, args, kwargs) or peek) if containers_in(peek.result) else peek
            known, arguments = set(map(id, containers_in(again.result))), peek.graph.trace.arguments
            if not isinstance(sized := peek.graph, SizedCall):
                return Shortcut(sized, Wiring.of(peek, arguments, given, known), peek.tensors, is_modal)
            if has_numbers(flatten(peek.result)[0]):  # They may be computed from a call's sizes.
                return None
            peek.tensors = sized.sized.boxed(peek.tensors)
            wiring = Wiring.of(peek, arguments - set(sized.sized.symbols.boxes), given, known)
            (shortcut := SizedShortcut(sized, wiring, peek.tensors, is_modal)).admit(key, given, peek.tensors)
            return shortcut
        except (NotRebuildableError, OutdatedError):
            return None


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    return all(type(each) in (Tensor, torch.nn.Parameter) and not has_attributes(each) for each in tensors)


def _mode(tensors: Sequence[Tensor]) -> Hashable:
    return _is_grad_enabled(), torch.is_inference_mode_enabled(), *[each.requires_grad for each in tensors]
