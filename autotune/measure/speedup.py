"""The user's own call, timed against eager."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from autotune.measure import memory, timing
from compiler.runtime.cuda_graph import LARGE_BLOCK_BYTES
from compiler.runtime.lanes import make_room_for_check

if TYPE_CHECKING:
    import torch

    from compiler.engine.program import Program
    from compiler.frontend import Controller

BRIEF_SECONDS = 0.15  # Where no search rests on it, and the user is waiting for a first answer.
QUICK_SECONDS = 0.3
QUICK_GRACE = 0.5
FULL_SECONDS = 0.7
_LIKELY_GAIN = 1.05
_CALL_MS = {"cuda": 0.1, "cpu": 10.0}  # Without a CUDA graph, each step costs some Python.


@dataclass(frozen=True)
class Comparison:
    eager: timing.Timing
    compiled: timing.Timing
    eager_bytes: int | None
    note: str | None = None
    """What was timed, if not the user's own call."""
    compiled_bytes: int | None = None

    @property
    def speedup(self) -> float | None:
        return timing.gain(self.eager, self.compiled)

    @property
    def slowdown(self) -> float | None:
        return timing.gain(self.compiled, self.eager)

    def is_loss(self, device: torch.device) -> bool:
        """Whether the plan itself is slower. A compiled call's fixed cost can be all of a tiny model's time."""
        return self.slowdown is not None and self.compiled.ms - self.eager.ms > _CALL_MS.get(device.type, 0.0)

    @property
    def favours_eager(self) -> bool:
        """Whether there is neither a proven gain nor a likely one, which a busy machine may keep from being proved."""
        return self.speedup is None and self.eager.ms < _LIKELY_GAIN * self.compiled.ms


def compare_with_eager(
    controller: Controller, seconds: float, grace: float, earlier: Comparison | None = None
) -> Comparison:
    device = controller.torch_device
    with controller.trial_calls() as calls:
        eager_bytes = earlier.eager_bytes if earlier else None
        if any(map(_has_large_arena, controller.programs)):  # Beside it, eager's activations would double the peak.
            make_room_for_check()
            theirs = timing.time_calls({"eager": calls.eager}, device, limit=seconds / 2, grace=grace / 2)
            eager_bytes = eager_bytes or memory.peak_bytes(calls.eager, device)
            calls.compiled()  # It records its CUDA graphs again.
            timings = _time({"compiled": calls.compiled}, device, seconds / 2, grace / 2, theirs)
        else:
            timings = _time({"eager": calls.eager, "compiled": calls.compiled}, device, seconds, grace, {})
            eager_bytes = eager_bytes if earlier else memory.peak_bytes(calls.eager, device)
        programs, ours_bytes = controller.programs, None
        if memory.compiled_bytes(programs) is not None:
            ours_bytes = memory.peak_bytes(calls.compiled, device, memory.kept_bytes(programs))
    return Comparison(timings["eager"], timings["compiled"], eager_bytes, calls.note, ours_bytes)


def _has_large_arena(program: Program) -> bool:
    return program.inputs.trains and program.executable.runners[0].block_bytes >= LARGE_BLOCK_BYTES


def _time(
    calls: dict[str, timing.Call], device: torch.device, seconds: float, grace: float, known: dict[str, timing.Timing]
) -> dict[str, timing.Timing]:
    for _ in range(2):  # A loss in a round or two may be set-up or a hiccup, and would cost the user the plan.
        timings = known | timing.time_calls(calls, device, limit=seconds, grace=grace)
        ours = timings["compiled"]
        if len(ours.samples) >= timing.FEW_ROUNDS or max(ours.samples) < timings["eager"].ms:
            break
    return timings
