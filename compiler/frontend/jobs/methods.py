"""Has an object's methods run as a job."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Generator
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from compiler.frontend.jobs.holdings import held_modules
from compiler.frontend.ledger import this_thread
from compiler.frontend.subclassing import sharing_state, subclass_with
from compiler.frontend.uses import may_edit

if TYPE_CHECKING:
    from compiler.frontend.jobs.job import Job

JOB = "_nbtune_job"
ORIGINAL = "_nbtune_original"


def methods_of(cls: type, job: Job) -> dict[str, Any]:
    """For a subclass: the public methods that it adds to a module's, or to any object's and with `__call__`."""
    is_module = issubclass(cls, nn.Module)
    names = [name for name in dir(cls) if not name.startswith("_") and not (is_module and hasattr(nn.Module, name))]
    names += [] if is_module else ["__call__"]
    own = (name for name in names if type(inspect.getattr_static(cls, name, None)) is FunctionType)
    return {JOB: job, **{name: _as_job(cls, name, job) for name in own}}


def as_job(original: Any, job: Job) -> Any:
    """An instance of a subclass that shares the object's `__dict__`."""
    cls: Any = type(original)

    def get(self: Any, name: str) -> Any:
        value = cls.__getattribute__(self, name)
        if name in vars(original):
            frame, run, held = sys._getframe(1), this_thread.run, held_modules({name: value})
            # A library asks for its scheduler between any two steps, while the GPU waits. Its frame tells sooner.
            if (may_edit(frame) and any(held)) if run and run.has_called else (any(held) and may_edit(frame)):
                job.refresh()
        return value

    members: dict[str, Any] = {
        **methods_of(cls, job),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__new__": lambda subclass, *args, **kwargs: cls(*args, **kwargs),
        "__class__": property(lambda self: cls),
        # Copies are of the plain object, so a pickle loads where nbtune is not installed.
        "__reduce_ex__": lambda self, protocol: (operator.itemgetter(0), ((original,),)),
        "__copy__": lambda self: copy.copy(original),
        "__deepcopy__": lambda self, memo: copy.deepcopy(original, memo),
        ORIGINAL: property(lambda self: original),
        "report": beside_own("report", original, lambda: job.report),
        "refresh": beside_own("refresh", original, lambda: job.refresh),
        **({"__getattribute__": get} if job.settings.freeze else {}),
    }
    return sharing_state(subclass_with(cls, members), original)


def beside_own(name: str, original: Any, ours: Callable[[], Any]) -> property:
    """An object's own methods still find the attribute that they know by this name."""

    def get(self: Any) -> Any:
        if not hasattr(original, name):
            return ours()
        caller = sys._getframe(1)
        caller = caller.f_back if caller.f_code.co_filename == __file__ and caller.f_back else caller
        return getattr(original, name) if caller.f_locals.get("self") is self else ours()

    return property(get, lambda self, value: setattr(original, name, value))


def _as_job(cls: type, name: str, job: Job) -> Callable[..., Any]:
    @functools.wraps(getattr(cls, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return getattr(cls, name)(self, *args, **kwargs)
        with job.running():
            result = getattr(cls, name)(self, *args, **kwargs)
        return _resumed(result, job) if inspect.isgenerator(result) else result

    return method


def _resumed(generator: Generator[Any, Any, Any], job: Job) -> Generator[Any, Any, Any]:
    """Between its items, the caller's own code is no part of the job."""
    resume = functools.partial(generator.send, None)
    with contextlib.closing(generator):
        while True:
            with job.running():
                try:
                    item = resume()
                except StopIteration as stop:
                    return stop.value
            try:
                resume = functools.partial(generator.send, (yield item))
            except Exception as error:
                resume = functools.partial(generator.throw, error)
