"""Sends each call to the specialization for its kind. Every call passes through here."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.engine.background import background
from compiler.frontend.compilation import TRAIN_MODE, Compilation, NotRun
from compiler.frontend.key import is_trained
from compiler.frontend.kinds import label_of
from compiler.frontend.ledger import CAPTURING, this_thread
from compiler.frontend.reachable import Reachable
from compiler.frontend.recompile_policy import RecompilePolicy
from compiler.frontend.validation import is_uninitialized
from compiler.runtime.cuda_graph import is_capturing
from compiler.runtime.lanes import make_room_for_eager
from compiler.support.structure import flatten
from compiler.support.torch_private import has_saved_tensor_hooks, is_observed

CHECKPOINTED = (
    "A training call ran eagerly because it was made under checkpoint() or other saved-tensor hooks. "
    "Compile the module that calls checkpoint() instead."
)
OBSERVED = "The call was made under vmap, forward-mode AD, a tracer or a torch mode, which expects to see each op."
_LAZY = "The model has lazy layers with no weights yet."
_CAPTURING = "A call within the capture of a CUDA graph ran eagerly. Make such a call beforehand, to have it compiled."

# Not `is_compiling`, which also holds while another thread compiles.
_is_traced_by_dynamo, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled


class Dispatcher:
    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        self._policy = RecompilePolicy(compilation.settings, compilation.notes.setdefault)
        self._static, self._routes = compilation.specializations.static, compilation.specializations.routes
        self._lock = threading.Lock()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compilation = self._compilation
        if _is_traced_by_dynamo():
            if compilation.own_forward is None:
                return type(compilation.model).forward(compilation.model, *args, **kwargs)
            return compilation.own_forward(*args, **kwargs)
        if (run := this_thread.run) is not None:
            return run.call(compilation, functools.partial(self.call, args, kwargs))
        forward = compilation.forward
        trains = _is_grad_enabled() and is_trained(compilation.owner, forward)
        if is_observed():  # Not even its shapes are read, which the observer would see.
            return self._call_eagerly(OBSERVED, "", args, kwargs)
        if trains and has_saved_tensor_hooks():
            compilation.notes[CHECKPOINTED] = None
            return self._call_eagerly(CHECKPOINTED, label_of(flatten((args, kwargs))[1]), args, kwargs)
        if kwargs:
            args, kwargs = compilation.spellings.respell(forward, args, kwargs)
        key, tensors = compilation.key(args, kwargs, trains)
        if (found := self._static.get(key)) is not None:
            return found.call(forward, args, kwargs, tensors, key)
        if (found := self._routes.get(key)) is not None:
            return background.around(found.call, forward, args, kwargs, tensors, key)
        if not kwargs:  # Only now, so that positional calls pay nothing.
            args, kwargs = compilation.spellings.respell(forward, args, kwargs)
            if kwargs:
                return self.call(args, kwargs)
        return background.around(self._call_new_kind, key, args, kwargs, tensors, trains)

    def _call_eagerly(self, reason: str, inputs: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compilation = self._compilation
        compilation.uses.count += 1
        return compilation.ledger.run_eagerly(reason, inputs, compilation.forward, args, kwargs)

    def _call_new_kind(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor], trains: bool
    ) -> Any:
        compilation = self._compilation
        compilation.has_trained |= trains
        known, family, forward = (
            compilation.specializations,
            compilation.family_of(args, kwargs, trains),
            compilation.forward,
        )
        if found := known.find_general(family, forward, args, kwargs, tensors, key):
            return found.call(forward, args, kwargs, tensors, key)
        with self._lock:
            known.observe(family, key, args, kwargs)
        counted = family if family.counts_as_one else key
        if (reason := self._objection(counted, trains, family.counts_as_one and family.is_marked)) is None:
            if type(result := compilation.compile_on_demand(key, args, kwargs, tensors, trains)) is not NotRun:
                self._policy.forget(counted)
                return result
            if found := self._static.get(key) or self._routes.get(key):
                self._policy.forget(counted)
                return found.call(forward, args, kwargs, tensors, key)
            reason = result.reason
        compilation.uses.count += 1
        make_room_for_eager()
        inputs, began = label_of(tensors), time.perf_counter()
        try:
            result = compilation.forward(*args, **kwargs)
            with self._lock:
                reason = self._policy.review(counted, tensors, (args, kwargs)) or reason
            return result
        finally:
            compilation.ledger.eager(reason, inputs, time.perf_counter() - began)

    def _objection(self, key: Hashable, trains: bool, is_due: bool) -> str | None:
        """Why this call is not to be compiled now."""
        compilation = self._compilation
        if is_capturing():
            compilation.notes[_CAPTURING] = None
            return CAPTURING
        if example := compilation.example:
            if compilation.owner is not None and compilation.owner.training and not (example.trains or trains):
                compilation.notes[TRAIN_MODE] = None
            last_uses = [each.last_used for each in compilation.specializations.all]
            with self._lock:
                if reason := self._policy.objection(key, last_uses, is_due):
                    return reason
        return _LAZY if is_uninitialized(Reachable(compilation.forward)) else None
