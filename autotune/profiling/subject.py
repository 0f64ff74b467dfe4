"""The call that is profiled, and whether it can be repeated."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autotune.profiling.recording import check_not_profiling
from compiler.engine.program import Program
from compiler.frontend import find_controller
from compiler.frontend.jobs.methods import JOB
from compiler.frontend.key import is_trained
from compiler.frontend.reachable import Reachable
from compiler.frontend.repeats import Repeats
from compiler.frontend.specialization import Specialization
from compiler.frontend.validation import is_uninitialized
from compiler.ir.device import main_device


class Subject:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        check_not_profiling()
        self.model, self.args, self.kwargs = model, args, kwargs
        holder: Any = model.__self__ if inspect.ismethod(model) else model
        self._controller = controller = find_controller(holder)
        self.frozen = controller is not None and controller.settings.freeze
        eager = original = controller.model if controller else holder
        if holder is not model:
            eager = getattr(original, model.__name__) if controller else model
        owner = _owner(original)
        # As in compiling: people forget `no_grad` around a model in eval mode.
        trains = is_trained(owner, controller.compilation.forward) if controller else owner is None or owner.training
        self._gradients = torch.is_grad_enabled() and trains
        self.obstacle: str | None = "its lazy layers have no weights yet"
        """Why the call is to be made only once."""
        job = vars(type(holder)).get(JOB)
        if job and job.report and not (controller and model is holder):
            self.obstacle = "it is a compiled job"
        elif not is_uninitialized(Reachable(eager)):
            with torch.set_grad_enabled(self._gradients):
                self._repeats = Repeats((eager, args, kwargs))
            # A compiled model is tied to its own state, and cannot run on a copy.
            self.obstacle = self._repeats.obstacle or (self._repeats.effects.obstacle if controller else None)
            if not self.obstacle:
                copy = self._repeats.copy
                eager, args, kwargs, self.rewind = copy.function, copy.args, copy.kwargs, copy.rewind
        self.owner, self.reachable = _owner(eager), Reachable(eager, args, kwargs)
        self.device = main_device(self.reachable.tensors)

    @property
    def name(self) -> str:
        if inspect.ismethod(self.model):
            return f"{type(self.model.__self__).__name__}.{self.model.__name__}"
        return str(getattr(self.model, "__name__", type(self.model).__name__))

    @property
    def would_compile(self) -> bool:
        """Whether this is a compiled model that has yet to be compiled for these inputs."""
        controller = self._controller
        if controller is None or self.model is not controller.compiled:
            return controller is not None and controller.compilation.example is None
        return self._compiled is None

    @property
    def runs_eagerly(self) -> bool:
        """Whether this is a compiled model that has no plan in use for these inputs."""
        return self._compiled is not None and not self._compiled.record.compiled

    @property
    def programs(self) -> list[Program]:
        return self._compiled.programs if self._compiled else []

    def calls(self) -> dict[str, Callable[[], Any]]:
        """The eager one, and any compiled one. Each is to be followed by `rewind`."""
        copy = self._repeats.copy
        is_compiled = self._controller is not None and not (self.would_compile or self.runs_eagerly)
        models = {"eager": copy.function} | ({"compiled": self.model} if is_compiled else {})
        return {name: functools.partial(each, *copy.args, **copy.kwargs) for name, each in models.items()}

    def repeated(self, call: Callable[[], Any]) -> Callable[[], Any]:
        return self._repeats.copy.rewinding(call)

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        with self._repeats.running(), torch.set_grad_enabled(self._gradients):
            yield

    @property
    def _compiled(self) -> Specialization | None:
        if (controller := self._controller) is None or self.model is not controller.compiled:
            return None
        return controller.compilation.compiled_for(self.args, self.kwargs, self._gradients)


def _owner(function: Any) -> nn.Module | None:
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None
