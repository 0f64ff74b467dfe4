"""Decides when a new kind of call is compiled."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from compiler.engine.settings import Settings
from compiler.support.structure import flatten

_MAX_COUNTED = 1024  # Kinds whose calls are being counted towards `compile_after`.
_NEW = "A new shape or other new kind of call runs eagerly until it recurs (compile_after={})."
_FULL = (
    "The model is compiled for {} kinds of call, all used more lately than further ones recur, so those run eagerly. "
    "Raise max_plans."
)
_GROWING = (
    "Calls that enlarge one of their arguments, such as a KV cache, run eagerly: each has new shapes. "
    "Give the cache a fixed size, or call the compiled model's generate()."
)


class RecompilePolicy:
    def __init__(self, settings: Settings, tell: Callable[[str], object]) -> None:
        self._settings, self._tell = settings, tell
        self._calls: dict[Hashable, deque[float]] = {}
        """When each kind's latest calls were made."""
        self._evictions = 0

    def objection(self, key: Hashable, last_uses: Sequence[float], is_due: bool = False) -> str | None:
        """Counts a call, and says why it is not to be compiled. `last_uses` are the times of the compiled kinds'.

        With no room left, it must have recurred since the least recently used kind was used. Each time that all
        have been replaced, that takes twice as many calls, so that kinds do not take turns for ever.
        """
        settings, is_full = self._settings, len(last_uses) >= self._settings.max_plans
        needed = settings.compile_after + 1 << (self._evictions // settings.max_plans if is_full else 0)
        calls = self._calls[key] = deque([*self._calls.pop(key, ()), time.monotonic()], needed)
        if len(self._calls) > _MAX_COUNTED:
            del self._calls[next(iter(self._calls))]
        if len(calls) <= settings.compile_after and not is_due:
            return _NEW.format(settings.compile_after)
        if is_full and (len(calls) < needed or calls[0] < min(last_uses)):
            self._tell(reason := _FULL.format(settings.max_plans))
            return reason
        self._evictions += is_full
        return None

    def forget(self, key: Hashable) -> None:
        self._calls.pop(key, None)

    def review(self, key: Hashable, before: Sequence[Tensor], arguments: Any) -> str | None:
        """After an eager call. Gives a reason why its like are never compiled, if there is one.

        Without this, each token of a generated text would copy the whole cache in and out.
        """
        after = flatten(arguments)[1]
        pairs = zip(before, after, strict=True) if len(before) == len(after) else ()
        if any(new is not old and new.numel() > old.numel() > 0 for old, new in pairs):
            self.forget(key)
            self._tell(_GROWING)
            return _GROWING
        return None
