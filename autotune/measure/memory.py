"""The most memory that a call's tensors take at once, beside its weights and inputs.

Tensors are counted, since the allocator tells its peak only after a reset, which would spoil the user's own figures.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch

from compiler.support.torch_private import TorchDispatchMode

if TYPE_CHECKING:
    from compiler.engine.executable import Executable
    from compiler.engine.program import Program


class _Meter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.peak = self._live = 0
        self._device = device

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        old = self._storages([*args, *(kwargs or {}).values()])
        for key, storage in self._storages([result]).items():
            if key not in old:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self._live += nbytes
        self.peak = max(self.peak, self._live)

    def _storages(self, values: Any) -> dict[int, torch.UntypedStorage]:
        found: dict[int, torch.UntypedStorage] = {}
        for value in values:
            if isinstance(value, list | tuple):
                found |= self._storages(value)
            elif isinstance(value, torch.Tensor) and value.layout == torch.strided and value.device == self._device:
                found[id(value.untyped_storage())] = value.untyped_storage()
        return found


def eager_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    try:
        with _Meter(device) as meter:
            call()
    except Exception:  # Not every op can be watched, and the figure is not worth a failure.
        return None
    return meter.peak


def compiled_bytes(programs: Collection[Program]) -> int | None:
    """The memory pool that the programs' CUDA graphs share, plus the copies of their arguments and results.

    None for training, whose two passes keep tensors for each other.
    """
    if not programs or any(program.inputs.trains for program in programs):
        return None
    return max(_working_bytes(program.executable) for program in programs) + sum(map(_copied_bytes, programs))


def _working_bytes(executable: Executable) -> int:
    schedule, buffers = executable.runners[0].schedule, executable.plan.buffers
    outside_arena: dict[int, int] = {}
    peak = 0
    for step, dying in zip(schedule.steps, schedule.dying, strict=True):
        outside_arena |= {buffer: buffers[buffer].nbytes for buffer in step.outputs if buffer not in schedule.offsets}
        peak = max(peak, sum(outside_arena.values()))
        for buffer in dying:
            outside_arena.pop(buffer, None)
    return schedule.arena_bytes + peak


def _copied_bytes(program: Program) -> int:
    plan = program.executable.plan
    results = [buffer for buffer, _ in plan.outputs] if program.executable.uses_graph else []
    return sum(plan.buffers[buffer].nbytes for buffer in (*program.inputs.arguments, *results))
