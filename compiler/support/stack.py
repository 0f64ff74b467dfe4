"""CPython maps a 16 KB chunk whenever its stack of frames outgrows the last one, and unmaps it on the way back.

Deep code that keeps crossing such a boundary, as tracers and interpreters do, can spend half its time on that.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_SLOTS = 1 << 15  # A chunk's size is a power of two, so this frame leaves as much again for its callees.


def with_stack_room(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_SLOTS)  # type: ignore[attr-defined]
    return call
