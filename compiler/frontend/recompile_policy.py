"""Decides when a new kind of call is compiled."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.engine.settings import Settings
from compiler.support.structure import flatten

_MAX_COUNTED = 1024  # Shapes whose calls are being counted towards `compile_after`.
_GROWING = (
    "Calls that enlarge one of their arguments, such as a KV cache, run eagerly: each has new shapes. "
    'Give the cache a fixed size, as generate(cache_implementation="static") does.'
)
_CROWDED = (
    "Further shapes are trained eagerly: each compiled one keeps its activations' memory, "
    "and half of the GPU's is in use. Pad the inputs to fewer sizes."
)


def is_crowded(device: torch.device) -> bool:
    """A step needs no more than is in use already, so there is room for another while half is free."""
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    return 2 * free < total


class RecompilePolicy:
    def __init__(self, settings: Settings, tell: Callable[[str], object]) -> None:
        self._settings, self._tell = settings, tell
        self._calls: dict[Hashable, int] = {}

    def admits(self, key: Hashable, plans: int, trained_on: torch.device | None) -> bool:
        """Counts a call. `plans` is how many kinds are compiled already."""
        calls = self._calls[key] = self._calls.pop(key, 0) + 1
        if len(self._calls) > _MAX_COUNTED:
            del self._calls[next(iter(self._calls))]
        if calls <= self._settings.compile_after:
            return False
        if plans >= (most := self._settings.max_plans):
            self._tell(
                f"The model is compiled for {most} input shapes or Python values, and further ones run eagerly. "
                "Pad the inputs to fewer sizes, or raise max_plans."
            )
            return False
        if trained_on and is_crowded(trained_on):
            self._tell(_CROWDED)
            return False
        return True

    def review(self, key: Hashable, before: Sequence[Tensor], arguments: Any) -> None:
        """After an eager call. Without this, the third text to be generated would wait for a plan for each token."""
        after = flatten(arguments)[1]
        pairs = zip(before, after, strict=True) if len(before) == len(after) else ()
        if any(new is not old and new.numel() > old.numel() > 0 for old, new in pairs):
            self._calls.pop(key, None)
            self._tell(_GROWING)
