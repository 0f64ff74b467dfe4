"""What limits a call, and what to try."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from autotune.profiling.accounting import Part
from autotune.profiling.peaks import Peaks

Bound = Literal["launch", "memory", "compute", "host", "unknown"]

_LAUNCH_US = 2.0  # Starting a kernel, or dispatching an op, takes about this long however little it does.
_BRIEF_US = 10.0  # A kernel of unknown work that ends this soon is mostly its own launch.


@dataclass(frozen=True)
class Circumstances:
    on_gpu: bool
    compiled: bool = False
    with_gradients: bool = False
    frozen: bool = False


@dataclass(frozen=True)
class Verdict:
    bound: Bound
    shares: dict[Bound, float]
    """Of the call's time."""
    reason: str
    advice: list[str]

    @property
    def name(self) -> str:
        return "unclassified" if self.bound == "unknown" else f"{self.bound}-bound"


def bound_of(part: Part, peaks: Peaks) -> Bound:
    """What bounds a kernel: whichever of its FLOPs, bytes and launches takes longest at the device's peaks."""
    work, us, launches = part.work, part.busy_us, part.launches
    if part.is_outside_torch:
        return "host"
    if not work.flops and not work.nbytes and us > _BRIEF_US * launches > 0:
        return "unknown"
    least: dict[Bound, float] = {
        "launch": _LAUNCH_US * launches,
        "memory": 1e6 * work.nbytes / peaks.bandwidth,
        "compute": 1e6 * work.flops / peaks.flops,
    }
    return max(least, key=least.__getitem__)


def judge(parts: Sequence[Part], peaks: Peaks, circumstances: Circumstances) -> Verdict:
    whole = sum(part.us for part in parts) or 1.0
    shares: dict[Bound, float] = dict.fromkeys(get_args(Bound), 0.0)
    done = dict.fromkeys(shares, 0.0)
    for part in parts:
        bound = bound_of(part, peaks)
        shares[bound] += part.us / whole
        done[bound] += part.work.flops / peaks.flops if bound == "compute" else part.work.nbytes / peaks.bandwidth
    bound = max(shares, key=shares.__getitem__)
    share, kernels = f"{shares[bound]:.0%} of the time", "kernels" if circumstances.on_gpu else "ops"
    pace = min(1e6 * done[bound] / (whole * shares[bound] or 1.0), 1.0)
    if bound == "launch":
        waiting = sum(part.waiting_us for part in parts if not part.is_outside_torch) / whole
        idle = "The GPU waits for Python and launches" if circumstances.on_gpu else "Python runs between ops"
        reason = f"{idle} for {waiting:.0%} of the time"
        if (small := shares[bound] - waiting) >= 0.01:
            reason += f", and {small:.0%} goes to {kernels} too small to fill the device"
    elif bound == "memory":
        reason = f"{share} goes to {kernels} that mostly move data, at {pace:.0%} of the measured bandwidth"
    elif bound == "compute":
        reason = f"{share} goes to large GEMMs and convolutions, at {pace:.0%} of the measured {peaks.dtype} peak"
    elif bound == "host":
        reason = f"{share} goes to lines that work or wait outside torch, such as in NumPy, in files or asleep"
    else:
        reason = f"{share} goes to {kernels} whose arithmetic and memory traffic are not known"
    return Verdict(bound, shares, f"{reason}.", _advice(bound, peaks, circumstances))


def _advice(bound: Bound, peaks: Peaks, circumstances: Circumstances) -> list[str]:
    on_gpu, eager, wide = circumstances.on_gpu, not circumstances.compiled, peaks.dtype in ("float32", "float64")
    could_freeze = circumstances.compiled and not (circumstances.frozen or circumstances.with_gradients)
    choices: dict[Bound, dict[str, bool]] = {
        "launch": {
            "Compile it with `nbtune.compile`, which replays the whole call as one CUDA graph.": eager and on_gpu,
            "Compile with `freeze=True` if the weights no longer change, which skips most checks.": could_freeze,
            "Use a larger batch, so that each launch has more to do.": True,
            "Replace Python loops over tensors with one batched op.": eager,
        },
        "memory": {
            "Compile it with `nbtune.compile`, which fuses ops so that less goes through memory.": eager and on_gpu,
            "Tune it with `nbtune.autotune`.": not eager and on_gpu,
            "Use `float16` or `bfloat16`, which halves the bytes.": wide and on_gpu,
            "Avoid large temporaries and copies in the hottest lines, or use a larger batch if weights dominate.": True,
        },
        "compute": {
            "Use `float16` or `bfloat16`, or allow TF32, to reach the tensor cores.": wide and on_gpu,
            "Run it on a GPU.": not on_gpu,
            "Tune it with `nbtune.autotune`, which searches for faster GEMMs.": on_gpu,
            "Do less arithmetic in the hottest lines: smaller inputs or narrower layers.": True,
        },
        "host": {
            "Start with the hottest lines. Compiling does not speed them up.": True,
            "Write array work with torch's ops, which can run on a GPU and be compiled.": True,
            "Move loading and waiting out of the call, such as into a `DataLoader`'s workers.": True,
        },
        "unknown": {"Look at the kernels, the longest first.": True},
    }
    advice = [text for text, applies in choices[bound].items() if applies]
    if circumstances.with_gradients and bound != "host":
        advice.insert(0, "For inference, call `model.eval()` and use `torch.no_grad()`: gradients are being recorded.")
    return advice
