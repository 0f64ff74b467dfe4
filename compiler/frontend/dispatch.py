"""Sends each call to the specialization for its kind. Every call passes through here."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.frontend.compilation import NOT_RUN, TRAIN_MODE, Compilation
from compiler.frontend.key import is_trained
from compiler.frontend.reachable import Reachable
from compiler.frontend.recompile_policy import RecompilePolicy
from compiler.frontend.validation import is_uninitialized
from compiler.runtime.cuda_graph import is_capturing
from compiler.support.torch_private import has_saved_tensor_hooks, is_observed

CHECKPOINTED = (
    "A training call ran eagerly because it was made under checkpoint() or other saved-tensor hooks. "
    "Compile the module that calls checkpoint() instead."
)
_CAPTURING = "A call within the capture of a CUDA graph ran eagerly. Make such a call beforehand, to have it compiled."

# Not `is_compiling`, which also holds while another thread compiles.
_is_traced_by_dynamo, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled


class Dispatcher:
    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        self._policy = RecompilePolicy(compilation.settings, compilation.notes.setdefault)
        self._lock = threading.Lock()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compilation = self._compilation
        if _is_traced_by_dynamo():
            if compilation.own_forward is None:
                return type(compilation.model).forward(compilation.model, *args, **kwargs)
            return compilation.own_forward(*args, **kwargs)
        forward = compilation.forward
        trains = _is_grad_enabled() and is_trained(compilation.owner, forward)
        if is_observed() or (trains and has_saved_tensor_hooks() and not compilation.notes.setdefault(CHECKPOINTED)):
            compilation.uses.count += 1
            return forward(*args, **kwargs)
        key, tensors = compilation.key(args, kwargs, trains)
        if (found := compilation.specializations.get(key)) is None:
            return self._call_new_kind(key, args, kwargs, tensors, trains)
        return found.call(forward, args, kwargs, tensors)

    def _call_new_kind(
        self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Tensor], trains: bool
    ) -> Any:
        compilation = self._compilation
        if self._is_due(key, trains):
            if (result := compilation.compile_on_demand(key, args, kwargs, tensors, trains)) is not NOT_RUN:
                return result
            if found := compilation.specializations.get(key):
                return found.call(compilation.forward, args, kwargs, tensors)
        compilation.uses.count += 1
        result = compilation.forward(*args, **kwargs)
        with self._lock:
            self._policy.review(key, tensors, (args, kwargs))
        return result

    def _is_due(self, key: Hashable, trains: bool) -> bool:
        compilation = self._compilation
        if is_capturing():
            compilation.notes[_CAPTURING] = None
            return False
        if example := compilation.example:
            if compilation.owner is not None and compilation.owner.training and not example.trains:
                compilation.notes[TRAIN_MODE] = None
            trained_on = compilation.torch_device if trains else None
            with self._lock:
                if not self._policy.admits(key, len(compilation.specializations), trained_on):
                    return False
        return not is_uninitialized(Reachable(compilation.forward))
