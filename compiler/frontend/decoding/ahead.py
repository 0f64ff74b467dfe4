"""Keeps the GPU's queue filled while the host reads earlier steps' results."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

STEPS_AHEAD = {"cuda": 2}
"""Fixed, so that a seed gives the same draws however quick the host is. Elsewhere a step has ended when it returns."""


def run_ahead(step: Callable[[], tuple[Tensor, Any]], count: int, device: torch.device) -> Iterator[tuple[Tensor, Any]]:
    """Each step's results, the first of them on the host. A few more steps may have run than the caller takes."""
    queued: deque[tuple[Tensor, Any, Any]] = deque()
    for number in range(count):
        cursor, rest = step()
        on_host = cursor.to("cpu", non_blocking=True, copy=True)
        queued.append((on_host, rest, torch.cuda.current_stream(device).record_event() if cursor.is_cuda else None))
        while len(queued) > (STEPS_AHEAD.get(device.type, 0) if number + 1 < count else 0):
            on_host, rest, copied = queued.popleft()
            if copied:
                copied.synchronize()
            yield on_host, rest
