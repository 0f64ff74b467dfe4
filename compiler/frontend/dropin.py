"""Objects that stand in for the user's module or function."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
import os
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from compiler.frontend.controller import Controller
from compiler.frontend.jobs.methods import beside_own, methods_of
from compiler.frontend.libraries import overrides_for, with_hook
from compiler.frontend.reachable import Reachable
from compiler.frontend.subclassing import sharing_state, subclass_with
from compiler.frontend.uses import may_edit
from compiler.support.torch_private import MODULE_STORES, call_module

if TYPE_CHECKING:
    from compiler.frontend.jobs.job import Job

CONTROLLER = "_nbtune_controller"
_HIDDEN = (
    "The compiled model's .{0} is nbtune's. The model's own .{0} is on the original, and its methods still use it."
)


def drop_in(controller: Controller, job: Job | None = None) -> Any:
    """A module's other methods run as the `job`."""
    is_module = isinstance(controller.model, nn.Module)
    controller.compiled = module_for(controller, job) if is_module else CompiledFunction(controller)
    return controller.compiled


def module_for(controller: Controller, job: Job | None) -> nn.Module:
    """An instance of a subclass that shares the model's `__dict__`, so that `generate()` and its kin reach us."""
    fast = sharing_state(_subclass(controller, job), controller.model)
    for name in ("report", "refresh"):
        if hasattr(controller.model, name):
            controller.compilation.notes[_HIDDEN.format(name)] = None
    return fast


def _subclass(controller: Controller, job: Job | None) -> type:
    model, cls = controller.model, type(controller.model)
    call, overrides = overrides_for(controller)
    may_be_hidden = "forward" in vars(model) or job is None  # A job's parts get their hooks through the originals.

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

    def change_class(self: nn.Module, other: type) -> None:
        """As `parametrize` does. The model changes, and this follows."""
        model.__class__ = other
        vars(object)["__class__"].__set__(self, _subclass(controller, job))

    members: dict[str, Any] = {
        **(methods_of(cls, job) if job and not overrides else {}),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__new__": new,
        "__class__": property(lambda self: type(model), change_class),
        # A pickle holds the plain model, and so loads where nbtune is not installed.
        "__reduce_ex__": lambda self, protocol: (operator.itemgetter(0), ((model,),)),
        "__copy__": lambda self: copy.copy(model),
        "__deepcopy__": lambda self, memo: _deep_copy(controller, memo),
        "__getattr__": lambda self, name: getattr(model, name),
        CONTROLLER: controller,
        "forward": _past_instance_attribute(forward, controller) if may_be_hidden else forward,
        "report": beside_own("report", model, lambda: (job and job.report) or controller.report),
        "refresh": beside_own("refresh", model, lambda: (job or controller).refresh),
    }
    if not hasattr(model, "save"):
        members["save"] = _save
    elif isinstance(getattr(cls, "save", None), FunctionType | MethodType):
        members["save"] = _beside_own_save(cls)
    if controller.settings.freeze:
        members |= _counting_uses(controller)
    members |= overrides
    if cls.__call__ is nn.Module.__call__:
        members["__call__"] = call_module
    return subclass_with(cls, members)


def _counting_uses(controller: Controller) -> dict[str, Any]:
    """Whoever gets at a frozen model's tensors through the compiled one may edit them unseen, as by `.data`."""
    model, compilation = controller.model, controller.compilation

    def get(self: nn.Module, name: str, depth: int = 1) -> Any:
        value = getattr(model, name)
        if not torch.compiler.is_dynamo_compiling():
            compilation.uses.count += may_edit(sys._getframe(depth), compilation.is_generating)
        return value

    def counted(name: str) -> property:
        return property(
            lambda self: get(self, name, 2),
            lambda self, value: vars(model).update({name: value}),
            lambda self: vars(model).pop(name),
        )

    holders = [name for name, value in vars(model).items() if name in MODULE_STORES or _holds_tensors(name, value)]
    # Pipelines ask for these at every step.
    plain = [name for name in ("device", "dtype") if isinstance(getattr(type(model), name, None), property)]
    return {
        "__getattr__": get,
        **{name: counted(name) for name in holders},
        **{name: getattr(type(model), name).getter(lambda self, name=name: getattr(model, name)) for name in plain},
    }


def _holds_tensors(name: str, value: Any) -> bool:
    is_for_calls = name in ("forward", "_old_forward") or "_hooks" in name  # accelerate's hooks read the second.
    return not is_for_calls and bool(Reachable(value).tensors)


def within_data_parallel(model: DistributedDataParallel, controller: Controller) -> nn.Module:
    """DDP's own Python, with its collectives, runs round the compiled module."""
    cls, inner = type(model), controller.compiled
    members = {name: vars(type(inner))[name] for name in ("report", "refresh")}
    members |= {"__module__": cls.__module__, "module": property(lambda self: inner), "save": _save}
    members |= {"__reduce_ex__": lambda self, protocol: (operator.itemgetter(0), ((model,),)), CONTROLLER: controller}
    return sharing_state(subclass_with(cls, members), model)


def _save(self: Any, path: str | os.PathLike[str]) -> None:
    """Write the model, as compiled for its example, to a file that `nbtune.load` runs without its source."""
    controller = getattr(self, CONTROLLER)
    controller.save(controller, path)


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
        model = controller.model
        if torch.compiler.is_dynamo_compiling() or not controller.compilation.has_own_forward:
            present = vars(self).get("forward")
            return forward.__get__(self) if present is controller.compilation.own_forward else present or model.forward
        return with_hook(model, forward.__get__(self))

    return property(get, lambda self, value: vars(self).update(forward=value))


class CompiledFunction:
    """A function, a bound method or another callable, compiled."""

    def __init__(self, controller: Controller) -> None:
        functools.update_wrapper(self, controller.model, updated=())
        self._nbtune_controller = controller

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._nbtune_controller.dispatcher.call(args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a decorator in a class body, it makes a method."""
        is_function = isinstance(self._nbtune_controller.model, FunctionType)
        return MethodType(self, instance) if is_function and instance is not None else self

    @property
    def report(self) -> Any:
        return self._nbtune_controller.report

    def refresh(self) -> None:
        """Take in the edits to a frozen model that torch cannot see."""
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
    return controller.on_copied(twin)
