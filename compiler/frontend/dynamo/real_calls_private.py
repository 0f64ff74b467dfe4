"""Calls that are made for real while tracing: of cached functions, pure methods and a module's one-time set-up."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

from torch import nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource

from compiler.frontend.dynamo.changes_private import Changes
from compiler.frontend.dynamo.hooks_private import MISS, as_variable, callee, leave_to_python, real_argument, start_over
from compiler.frontend.dynamo.trace import Assumptions
from compiler.support.writes import no_effects


def call_cached(
    assumptions: Assumptions, original: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    """A cached function's result is the one in its cache. Dynamo would compute another."""
    wrapper = variable.wrapper_obj
    if not hasattr(wrapper, "cache_info") or str(wrapper.__module__).partition(".")[0] == "torch":
        return original(variable, tx, args, kwargs)
    given = [real_argument(each) for each in (*variable.self_args(), *args)]
    call = functools.partial(wrapper, *given, **{name: real_argument(each) for name, each in kwargs.items()})
    if (result := _cached_result(call, wrapper.__wrapped__)) is MISS:
        before = Changes(tx.output).objects
        original(variable, tx, args, kwargs)  # Only to learn that it changes nothing.
        with contextlib.suppress(Exception), no_effects():
            result = call() if len(Changes(tx.output).objects) == len(before) else MISS
    if result is MISS:
        leave_to_python(
            "Cached function", "Its first call has effects, or draws random numbers. Call it once beforehand."
        )
    assumptions.add_test(lambda: call() is result, "The result of a cached function changed.")
    return as_variable(tx, result)


def call_pure_method(assumptions: Assumptions, tx: Any, method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Called for real, and its result kept. None leaves it to Dynamo."""
    method, books = method.realize(), tx.output.side_effects
    if isinstance(bound := getattr(method, "value", None), MethodType) and method.source:
        owner, source = bound.__self__, AttrSource(method.source, "__self__")
    elif getattr(getattr(method, "obj", None), "source", None):
        owner, source = method.obj.value, method.obj.source
    else:
        return None
    if owner in books and books.is_modified(books[owner]):
        return None
    keywords = {name: real_argument(each) for name, each in kwargs.items()}
    if (result := callee(method)(owner, *map(real_argument, args), **keywords)) is owner:
        return None
    install_guard(source.make_guard(GuardBuilder.ID_MATCH))
    attributes, before = vars(owner), dict(vars(owner))
    assumptions.add_test(lambda: attributes == before, f"A {type(owner).__name__} changed.")
    return as_variable(tx, result)


def set_up(tx: Any, function: Callable[[Any], None], module: Any, is_done: Callable[[Any], bool]) -> None:
    """Readies a module, unless that has been done. The trace then starts over."""
    if module.source and isinstance(real := getattr(module.realize(), "value", None), nn.Module) and not is_done(real):
        function(real)
        if is_done(real):
            start_over(tx)


class _Missed(BaseException):
    pass


def _cached_result(call: Callable[[], Any], function: Any) -> Any:
    """What `call` returns from the cache, or `MISS` if it would have to run `function`."""
    code = getattr(function, "__code__", None)

    def stop_at_entry(frame: FrameType, event: str, argument: Any) -> None:
        if frame.f_code is code:
            raise _Missed

    if code is None:
        return MISS
    before = sys.gettrace()
    sys.settrace(stop_at_entry)
    try:
        return call()
    except _Missed:
        return MISS
    finally:
        sys.settrace(before)
