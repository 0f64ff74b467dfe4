"""Where a compiled call's time goes, by torch's profiler."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from autotune.profiling.recording import Recorder
from benchmarks.subject import Subject
from compiler.engine.bench import Bench
from compiler.frontend import controller_of
from compiler.kernels.candidate import ATEN

_CALLS = 5
_NAME_LENGTH = 100  # Library kernels' names run to kilobytes.


def record_profile(subject: Subject, fast: Any) -> None:
    times, launches = kernel_times(lambda: fast(*subject.inputs), subject.device)
    total = sum(times.values())
    kernels = [{"name": name, "count": launches[name], "us": us} for name, us in times.items()]
    figures = {"total_us": total, "kernels": kernels, "unsupported_share": None}
    subject.turns.record(profile=figures)  # Now, since an op may reject the made-up operands of the next step.
    if total and (unsupported := _unsupported_us(fast, subject.device)) is not None:
        subject.turns.record(profile=figures | {"unsupported_share": unsupported / total})


def kernel_times(call: Callable[[], Any], device: torch.device) -> tuple[dict[str, float], Counter[str]]:
    """Microseconds in one call, the largest first, and launches. Overlaps count once. On a CPU, ops are kernels."""
    call()
    traced = Recorder(device if device.type == "cuda" else None).record(call, stepwise=False, calls=_CALLS).call
    times: dict[str, float] = defaultdict(float)
    launches: Counter[str] = Counter()
    for each in traced.kernels if device.type == "cuda" else filter(lambda op: op.name, traced.stretches):
        times[each.name[:_NAME_LENGTH]] += each.us
        launches[each.name[:_NAME_LENGTH]] += 1
    return dict(sorted(times.items(), key=lambda item: -item[1])), launches


def _unsupported_us(fast: Any, device: torch.device) -> float | None:
    """Each op without a lowering is run alone, since a graph's replay does not say which op launched what."""
    controller = controller_of(fast)
    if not controller.programs or any(fallback.kind == "unsupported" for fallback in controller.fallbacks):
        return None  # A whole graph runs eagerly, and has no specs to time.
    steps = [step for program in controller.programs for step in program.executable.plan.call_steps]
    total = 0.0
    for spec, count in Counter(step.spec for step in steps if step.unsupported).items():
        times, _ = kernel_times(Bench(spec, device).load(ATEN), device)
        total += count * sum(times.values())
    return total
