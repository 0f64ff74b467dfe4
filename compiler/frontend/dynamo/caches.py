"""Looks into a `functools.lru_cache` without running the user's function behind it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

MISS = object()


class _Missed(BaseException):
    pass


def cached_result(call: Callable[[], Any], function: Any) -> Any:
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
