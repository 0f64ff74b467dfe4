"""A compiled object is an instance of a subclass of the original's class, and shares the original's `__dict__`."""

from __future__ import annotations

from types import new_class
from typing import Any


def subclass_with(cls: type, members: dict[str, Any]) -> type:
    """It has the name of `cls`."""
    return new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(members))


def sharing_state(subclass: type, original: Any) -> Any:
    """An instance that is made without running any of the class's own code."""
    instance: Any = object.__new__(subclass)
    object.__setattr__(instance, "__dict__", vars(original))
    return instance
