"""Compiles each outermost module that a job calls, at its first call, and watches the run in which that happens."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from compiler.engine.settings import Settings
from compiler.frontend import libraries
from compiler.frontend.compilation import Compilation
from compiler.frontend.controller import Controller
from compiler.frontend.dropin import CONTROLLER, drop_in
from compiler.frontend.jobs.calls_private import parts_of, see_module_calls
from compiler.frontend.jobs.holdings import name_of
from compiler.frontend.ledger import this_thread
from compiler.runtime.cuda_graph import is_capturing
from compiler.support.structure import tensors_in
from compiler.support.torch_private import call_module, has_global_hooks, has_hooks, without_torch_compile

_LONGEST_WATCH_S = 10.0  # Compiling aside. A longer run, such as a training loop, is judged by that much of it.
_HOOKED = "A module that has hooks ran as Python. Its children were compiled instead, unless they have hooks too."
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@dataclass(eq=False)
class Part:
    """A module of a job, with what the watched runs saw of it."""

    name: str
    controller: weakref.ref[Controller]
    calls: int = 0
    steps: int = 0
    """The tokens that its `generate()` went on to."""


class Job:
    def __init__(
        self, settings: Settings, names: Callable[[], Mapping[str, Any]], root: Controller | None = None
    ) -> None:
        """`root` is the compiled module whose methods the job is, if any. Its parts are named from `names`."""
        self.settings, self._names, self._root = settings, names, root and weakref.ref(root)
        self.parts: list[Part] = []
        self.outside_seconds = 0.0
        """What the watched runs spent outside the parts."""
        self.report: Any = None
        """Only kept here. `autotune` writes it once there is a part besides the root, and sets the functions below."""
        self.on_part: Callable[[Part], None] = lambda part: None
        self.on_watched: Callable[[], None] = lambda: None
        """Called after a run that met new parts, or when it has been watched for long enough."""
        self.on_ended: Callable[[], None] = lambda: None
        """For a program to call last, however it ends."""
        self.on_note: Callable[[str], None] = lambda note: None
        self._parts = weakref.WeakKeyDictionary[Compilation, Part]()
        self._lock = threading.RLock()
        if root:
            self._add(type(root.model).__name__, root)

    @contextlib.contextmanager
    def running(self, is_program: bool = False) -> Iterator[Run]:
        """A whole program's run takes in its other threads, and is watched from its first module on."""
        if (outer := this_thread.run) is not None and outer.job is self:
            yield outer
            return
        see_module_calls()
        run = this_thread.run = Run(self, is_program)
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, this_thread, "run", outer)
            stack.enter_context(libraries.joining_jobs(is_program))
            if is_program:
                type(this_thread).run = run
                stack.callback(setattr, type(this_thread), "run", None)
            try:
                yield run
            finally:
                # It may have edited weights unseen, as fusing an adapter does.
                if run.has_looked and not run.has_called:
                    self.refresh()
        run.stop_watching()

    def refresh(self) -> None:
        for part in list(self.parts):
            if controller := part.controller():
                controller.refresh()

    def controller_for(self, module: nn.Module) -> Controller:
        if self._root and (root := self._root()) and root.model is module:
            return root
        with self._lock:
            if self not in (known := parts_of(module)):
                disabled = self.settings.disable | libraries.options_off_for(module)
                known[self] = self._new_part(
                    name_of(module, self._names()), module, replace(self.settings, disable=disabled)
                )
            return known[self]

    def compiled_function(self, function: Callable[..., Any]) -> Controller:
        """A part that is no module. The caller keeps it."""
        return self._new_part(function.__name__, function, self.settings)

    def part_of(self, compilation: Compilation) -> Part | None:
        return self._parts.get(compilation)

    def _new_part(self, name: str, model: Any, settings: Settings) -> Controller:
        controller = Controller(model, settings)
        if self._root and (root := self._root()):  # The root's own calls may edit its children.
            controller.compilation.uses = root.compilation.uses
        drop_in(controller)
        self.on_part(self._add(name, controller))
        return controller

    def _add(self, name: str, controller: Controller) -> Part:
        part = self._parts[controller.compilation] = Part(name, weakref.ref(controller))
        self.parts.append(part)
        return part


class Run:
    """One call of a job's method, or a cell or a script. Within a part's call, its thread has none."""

    def __init__(self, job: Job, is_program: bool) -> None:
        self.job, self.has_called = job, False
        self.has_looked = False
        """Whether it has asked a frozen model for a module or a tensor."""
        self._thread, self._process = threading.get_ident(), os.getpid()
        self._left_at = None if is_program else time.perf_counter()
        """When the last call of a part ended."""
        self._seconds: float | None = None
        """How long it has been watched. None while it is not."""

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != self._process or _is_compiled(module):
            return self._apart(functools.partial(call_module, module, *args, **kwargs))
        known = parts_of(module).get(self.job)
        is_hooked = has_global_hooks() or (has_hooks(module) and not hasattr(module, "_get_fsdp_state"))
        if is_hooked and _has_weights(module):  # A hook would be handed the compiled module, which it may not know.
            self.job.on_note(_HOOKED)
        if is_hooked or not _suits(module, known, args, kwargs):  # Its children come next.
            return call_module(module, *args, **kwargs)
        fast: Any = (known or self.job.controller_for(module)).compiled
        return call_module(fast, *args, **kwargs)

    def call(self, compilation: Compilation, call: Callable[[], Any]) -> Any:
        """Every call of a compiled model comes through here."""
        if (part := self.job.part_of(compilation)) is None or not this_thread.counts:
            return self._apart(call)
        self.has_called = True
        if threading.get_ident() != self._thread or (self._seconds is None and part.calls) or is_capturing():
            return self._apart(call)
        ledger, began = compilation.ledger, _clock()
        outside = 0.0 if self._left_at is None else began - self._left_at
        calls, compilations = sum(ledger.calls.values()), ledger.compilations
        self.job.outside_seconds += outside
        result = self._apart(call)
        part.calls += 1
        part.steps += max(sum(ledger.calls.values()) - calls - 1 - len(compilation.parts), 0)
        self._left_at = _clock()
        self._seconds = (
            (self._seconds or 0.0) + outside + (self._left_at - began) * (ledger.compilations == compilations)
        )
        if self._seconds > _LONGEST_WATCH_S:
            self.stop_watching()
        return result

    def stop_watching(self) -> None:
        if self._seconds is not None and self._left_at is not None:
            self.job.outside_seconds += _clock() - self._left_at
            self._seconds = self._left_at = None
            self._apart(self.job.on_watched)

    def _apart(self, call: Callable[[], Any]) -> Any:
        outer, this_thread.run = this_thread.run, None
        try:
            return call()
        finally:
            this_thread.run = outer
            if self._seconds is None:  # Or an unwatched call's time would count as spent outside.
                self._left_at = None


def _is_compiled(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return is_scripted or CONTROLLER in vars(type(module)) or without_torch_compile(module) is not module


def _suits(module: nn.Module, known: Controller | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if known:
        return known.compilation.has_own_forward and not known.compilation.was_declined
    return _has_weights(module) and not isinstance(module, _WRAPPERS) and bool(tensors_in((args, kwargs)))


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _clock() -> float:
    if torch.cuda.is_initialized() and not is_capturing():
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()
