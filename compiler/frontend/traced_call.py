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
from compiler.frontend.graph_call import Record
from compiler.frontend.graph_compiler import NOT_FROZEN, GraphCompiler
from compiler.frontend.reachable import Reachable
from compiler.frontend.shortcut import STALE, Shortcut, Wiring
from compiler.support.errors import OutdatedError
from compiler.support.structure import NotRebuildableError, builder, flatten

_REFOLD_COST = 8  # Folding the weights again costs about as much as freezing saves in that many calls.
_MOST_LOSS = 14 * _REFOLD_COST
_is_grad_enabled = torch.is_grad_enabled


class TracedCall:
    """A `Specialization`'s `run`. A literal trace answers `is_compiling()` and runs NumPy as eager does."""

    def __init__(self, forward: Forward, record: Record, trains: bool, is_literal: bool) -> None:
        self._record, self._trains = record, trains
        self._start(forward, is_literal)

    def __call__(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor]
    ) -> Any:
        record = self._record
        if not record.settings.freeze:
            record.uses.count += 1
            return self.capture(forward, args, kwargs)
        self._calls += 1
        mode = _mode(tensors) if self._is_modal or _is_grad_enabled() else None
        shortcut = self._shortcuts.get(mode)
        if shortcut is not None and (result := shortcut(tensors)) is not STALE:
            return result
        if self._is_freezing_a_loss():
            record.add_note(NOT_FROZEN.format("it is used or changed between most of them"))
            record.settings = replace(record.settings, freeze=False)
            self._start(forward, is_literal=False)
            with record.as_first_call():
                return self.capture(forward, args, kwargs)
        if shortcut is not None or mode not in self._shortcuts:
            self._shortcuts[mode] = self._find_shortcut(forward, args, kwargs, mode is not None)
        runs, versions = record.frozen_runs, self.capture.versions
        try:
            return self.capture(forward, args, kwargs)
        finally:
            record.uses.count += record.frozen_runs == runs  # The call may have edited the weights unseen.
            if self.capture.versions != versions:
                self._shortcuts.pop(mode, None)

    def _start(self, forward: Forward, is_literal: bool) -> None:
        record = self._record
        record.first_call, record.compiled = [], []
        self.compiler = GraphCompiler(forward, record, self._trains)
        rules = functools.partial(Rules, not is_literal, not is_literal, not self._trains, not record.settings.freeze)
        self.capture = DynamoCapture(self.compiler, rules, self._trains)
        self._shortcuts: dict[Hashable, Shortcut | None] = {}
        self._is_modal, self._calls, self._loss = False, 0, 0

    def _is_freezing_a_loss(self) -> bool:
        """Of late: many quiet calls long ago must not pay for a model that now changes all the time."""
        self._loss = max(0, self._loss + _REFOLD_COST * self._record.refolds - self._calls)
        self._calls = self._record.refolds = 0
        return self._loss >= _MOST_LOSS

    def _find_shortcut(
        self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any], is_modal: bool
    ) -> Shortcut | None:
        structure, tensors = flatten((args, kwargs))
        if any(vars(each) or type(each) not in (Tensor, torch.nn.Parameter) for each in tensors):
            return None
        try:
            # Other objects on the same memory, in case the model itself holds one of this call's tensors.
            given = [each.detach().requires_grad_(each.requires_grad) for each in tensors]
            args, kwargs = builder(structure)(given)
            peek = self.capture.peek(forward, args, kwargs)
            if peek is None or peek.outputs is None or not (peek.graph.runner and peek.graph.runner.settings.freeze):
                return None
            if peek.graph.trace.reads_grad_mode and not is_modal:
                self._is_modal = True
                return None
            wiring = Wiring.of(peek, peek.graph.trace.arguments, given, Reachable(forward, args, kwargs))
            return Shortcut(peek.graph, wiring, peek.tensors, is_modal)
        except (NotRebuildableError, OutdatedError):
            return None


def _mode(tensors: Sequence[Tensor]) -> Hashable:
    return _is_grad_enabled(), torch.is_inference_mode_enabled(), *[each.requires_grad for each in tensors]
