"""The calling thread's autocast state, as a value."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from compiler.support.torch_private import any_autocast_enabled

Autocast = tuple[torch.dtype | None, ...]
"""For each device type, autocast's dtype, or None where it is off."""

_DEVICE_TYPES = ("cpu", "cuda")
NO_AUTOCAST: Autocast = (None, None)


def current_autocast() -> Autocast:
    if not any_autocast_enabled():
        return NO_AUTOCAST
    return tuple(
        [torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in _DEVICE_TYPES]
    )


@contextlib.contextmanager
def autocasting(wanted: Autocast) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, dtype, present in zip(_DEVICE_TYPES, wanted, current_autocast(), strict=True):
            if dtype != present:
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        yield
