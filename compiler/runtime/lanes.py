"""The workspaces of training calls. Shapes that take turns share one, and calls that overlap get one each."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from compiler.runtime.cuda_graph import LARGE_BLOCK_BYTES, Workspace, is_capturing
from compiler.support.memory import free_bytes, release_cached_memory

_EAGERS_SHARE = 3  # Eager's activations can take this many times our arena.


class Lane(Workspace):
    def __init__(self, whole: Workspace) -> None:
        super().__init__(whole.streams)
        self.lock = whole.lock
        self.user: weakref.ref[Any] | None = None
        """The call whose activations lie here, for as long as it awaits a backward pass."""

    @property
    def is_idle(self) -> bool:
        return self.user is None or self.user() is None


_lanes: weakref.WeakKeyDictionary[Workspace, list[Lane]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def idle_lane(whole: Workspace) -> Lane:
    with _lock:
        lanes = _lanes.setdefault(whole, [])
    if (lane := next((each for each in lanes if each.is_idle), None)) is None:
        lanes.append(lane := Lane(whole))
    return lane


def make_room_for_eager() -> None:
    """Frees idle lanes, if a run on torch's kernels might not fit beside them. Their next calls record them again."""
    _free(_crowds_out_eager)


def make_room_for_check() -> None:
    """Frees large ones even if it would fit, so that compiling needs little more memory than eager."""
    _free(lambda block: len(block) >= LARGE_BLOCK_BYTES or _crowds_out_eager(block))


def _crowds_out_eager(block: Tensor) -> bool:
    return free_bytes(block.device) < _EAGERS_SHARE * len(block)


def _free(is_in_the_way: Callable[[Tensor], bool]) -> None:
    with _lock:
        every = [lane for lanes in _lanes.values() for lane in lanes]
    devices = set()
    for lane in every:
        if not is_capturing() and lane.lock.acquire(blocking=False):
            try:
                block = next((graph.block for graph in lane.graphs), None) if lane.is_idle else None
                if block is not None and is_in_the_way(block):
                    devices.add(block.device)
                    lane.drop_graphs(block.device)
                del block
            finally:
                lane.lock.release()
    for device in devices:
        release_cached_memory(device)
