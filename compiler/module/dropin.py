"""Objects that stand in for the user's module or function."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
import os
from collections.abc import Callable
from types import FunctionType, MethodType, new_class
from typing import Any

from torch import nn

from compiler.module.controller import Controller
from compiler.torch_private import CHANGING_WEIGHTS, call_module

CONTROLLER = "_nbtune_controller"


def drop_in(controller: Controller) -> Any:
    controller.compiled = (_module if isinstance(controller.model, nn.Module) else CompiledFunction)(controller)
    return controller.compiled


def _module(controller: Controller) -> nn.Module:
    """An instance of a subclass that shares the model's `__dict__`, so that `generate()` and its kin reach us."""
    model, cls, call = controller.model, type(controller.model), controller.call

    @functools.wraps(cls.forward)  # `generate()` chooses what to pass by this signature.
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call(args, kwargs)

    def new(subclass: type, /, *args: Any, **kwargs: Any) -> nn.Module:
        """A slice of a `Sequential`, or a replica, is another model: it must not run this one."""
        try:
            return cls(*args, **kwargs)
        except TypeError:
            if args or kwargs:
                raise
            return object.__new__(cls)

    members: dict[str, Any] = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__new__": new,
        # A pickle holds the plain model, and so loads where nbtune is not installed.
        "__reduce_ex__": lambda self, protocol: (operator.itemgetter(0), ((model,),)),
        "__copy__": lambda self: copy.copy(model),
        "__deepcopy__": lambda self, memo: _deep_copy(controller, memo),
        CONTROLLER: controller,
        "forward": _past_instance_attribute(forward, controller) if "forward" in vars(model) else forward,
        "report": property(lambda self: controller.report),
        "refresh": lambda self: controller.refresh(),
    }
    if not hasattr(model, "save"):
        members["save"] = _save
    elif isinstance(getattr(cls, "save", None), FunctionType | MethodType):
        members["save"] = _beside_own_save(cls)
    if hasattr(cls, "get_compiled_call"):  # On a GPU, `generate()` would hand its decoding steps to torch.compile.
        members["get_compiled_call"] = lambda self, *args, **kwargs: self.__call__
    if controller.settings.freeze:
        members |= {name: _then_refreshing(getattr(cls, name)) for name in CHANGING_WEIGHTS}
    if cls.__call__ is nn.Module.__call__:
        members["__call__"] = call_module
    fast: Any = object.__new__(new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(members)))
    object.__setattr__(fast, "__dict__", vars(model))
    return fast


def _then_refreshing(method: Callable[..., Any]) -> Callable[..., Any]:
    """Not at once: a model that is moved off the GPU between uses would be compiled again each time."""

    @functools.wraps(method)
    def change(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        getattr(self, CONTROLLER).needs_refresh = True
        return method(self, *args, **kwargs)

    return change


def _save(self: Any, path: str | os.PathLike[str]) -> None:
    """Write the model, as compiled for its example, to a file that `nbtune.load` runs without its source."""
    from compiler.saved.saving import save

    save(getattr(self, CONTROLLER), path)


def _beside_own_save(cls: Any) -> Callable[..., Any]:
    """A class's own `save` keeps every call but one with a lone path to an .nbt file."""

    @functools.wraps(cls.save)
    def save(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        match [*args, *kwargs.values()]:
            case [str() | os.PathLike() as path] if os.fsdecode(path).endswith(".nbt"):
                return _save(self, path)
        plain: Any = super(type(self), self)
        return plain.save(*args, **kwargs)

    return save


def _past_instance_attribute(forward: Callable[..., Any], controller: Controller) -> property:
    """A `forward` that was set on the instance, as accelerate does, would hide a plain method."""

    def get(self: nn.Module) -> Any:
        present = vars(self).get("forward")
        return forward.__get__(self) if present is controller.forward else present or controller.model.forward

    return property(get, lambda self, value: vars(self).update(forward=value))


class CompiledFunction:
    """A function, a bound method or another callable, compiled."""

    def __init__(self, controller: Controller) -> None:
        functools.update_wrapper(self, controller.model, updated=())
        self._nbtune_controller = controller

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._nbtune_controller.call(args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a decorator in a class body, it makes a method."""
        is_function = isinstance(self._nbtune_controller.model, FunctionType)
        return MethodType(self, instance) if is_function and instance is not None else self

    @property
    def report(self) -> Any:
        return self._nbtune_controller.report

    def refresh(self) -> None:
        """Take in the new weights of a frozen model."""
        self._nbtune_controller.refresh()

    save = _save

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _deep_copy(self._nbtune_controller, memo)

    def __reduce__(self) -> Any:
        return operator.itemgetter(0), ((self._nbtune_controller.model,),)

    def __repr__(self) -> str:
        return f"<compiled {self._nbtune_controller.model!r}>"


def _deep_copy(controller: Controller, memo: dict[int, Any]) -> Any:
    settings = dataclasses.replace(controller.settings, on_phase=lambda phase: None, workspaces={})
    twin = Controller(copy.deepcopy(controller.model, memo), settings)
    fast = drop_in(twin)
    controller.on_copied(twin)
    return fast
