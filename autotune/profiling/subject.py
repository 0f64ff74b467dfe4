"""A call that can be made again and again, and leaves no trace."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from compiler.capture.structure import tensors_in
from compiler.device import main_device
from compiler.errors import UsageError
from compiler.module import Controller, controller_of
from compiler.module.example import as_forward_sees
from compiler.module.rehearsal import Rehearsal, rewinder
from compiler.module.training import is_trained
from compiler.module.validation import is_uninitialized


class Subject:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.args, self.kwargs = model, args, kwargs
        holder: Any = model.__self__ if inspect.ismethod(model) else model
        self._controller = controller = _controller(holder)
        self.frozen = controller is not None and controller.settings.freeze
        original = controller.model if controller else holder
        self.eager: Callable[..., Any] = original
        """The model as it was before compiling."""
        if holder is not model:
            self.eager = getattr(original, model.__name__) if controller else model
        owner = getattr(original, "__self__", original)
        self.owner = owner if isinstance(owner, nn.Module) else None
        self._rehearsal = Rehearsal(self.eager, args, kwargs)
        self.reachable = self._rehearsal.reachable
        if is_uninitialized(self.reachable):
            raise UsageError("The model has lazy layers with no weights yet. Call it once, then profile it.")
        self.device = main_device(self.reachable.tensors)
        # As in compiling: people forget `no_grad` around a model in eval mode.
        trains = is_trained(self.owner, controller.forward) if controller else self.owner is None or self.owner.training
        self._gradients = torch.is_grad_enabled() and trains
        self.with_gradients = False
        """Whether the result has a graph behind it, which inference has no use for."""
        self.rewind: Callable[[], None] = lambda: None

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
            return controller is not None and not controller.prepared
        args, kwargs = as_forward_sees(controller.model, self.args, self.kwargs)
        return not controller.is_compiled_for(args, kwargs, self._gradients)

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Makes one eager call to learn what it changes, and at the end puts all of that back."""
        rehearsal = self._rehearsal
        gradients = [(tensor, tensor.grad) for tensor in self.reachable.tensors if tensor.is_leaf]

        def put_gradients_back() -> None:
            for tensor, gradient in gradients:
                if tensor.grad is not gradient:
                    tensor.grad = gradient

        try:
            with rehearsal.run(), torch.set_grad_enabled(self._gradients), rehearsal.journal:
                result = self.eager(*self.args, **self.kwargs)
            self.with_gradients = any(tensor.grad_fn for tensor in tensors_in(result))
            del result
            self.rewind = rewinder(rehearsal.changes, rehearsal.journal) or self.rewind
            with rehearsal.run(), torch.set_grad_enabled(self._gradients):
                yield
        finally:
            put_gradients_back()


def _controller(model: Any) -> Controller | None:
    with contextlib.suppress(UsageError):
        return controller_of(model)
    return None
