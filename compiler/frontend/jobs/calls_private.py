"""Sees the calls of modules, through the slot that `Module.compile()` fills. Only a job's thread is affected."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback

from compiler.frontend.ledger import this_thread
from compiler.support.torch_private import backward_id, is_observed

_SLOT = "_compiled_call_impl"


class _Parts:
    """A module's compiled forms, by job. Held by the module, they go with it. No copy or pickle of it has them."""

    __slots__ = ("by_job", "module")

    def __init__(self, module: nn.Module) -> None:
        self.module, self.by_job = weakref.ref(module), weakref.WeakKeyDictionary[Any, Any]()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Slot:
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None or torch.compiler.is_dynamo_compiling():
            return None
        own = module.__dict__.get(_SLOT)
        if own is not None and type(own) is not _Parts:
            return own
        return None if (run := watching_run()) is None else functools.partial(run.call_module, module)

    def __set__(self, module: nn.Module, value: Any) -> None:
        vars(module)[_SLOT] = value


@functools.cache
def see_module_calls() -> None:
    """For good: taking it away again would fail the guards of whatever was traced meanwhile."""
    setattr(nn.Module, _SLOT, _Slot())


def watching_run() -> Any:
    """This thread's, unless a tracer, a backward pass or nbtune itself makes the call."""
    run = this_thread.run
    if run is None or not this_thread.counts or get_eval_frame_callback() or backward_id() >= 0 or is_observed():
        return None
    return run


def parts_of(module: nn.Module) -> weakref.WeakKeyDictionary[Any, Any]:
    found = vars(module).get(_SLOT)
    if found is not None and type(found) is not _Parts:  # `Module.compile()` has it.
        return weakref.WeakKeyDictionary()
    if found is None or found.module() is not module:  # A replica has a copy of the original's attributes.
        found = vars(module)[_SLOT] = _Parts(module)
    return found.by_job
