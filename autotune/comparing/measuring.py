"""Times and checks one backend, giving one row of a comparison."""

from __future__ import annotations

import re
import time

import torch

from autotune.comparing.contender import Backend, NoResultError
from autotune.comparing.memory import pooled_bytes
from autotune.comparing.results import Row
from autotune.comparing.subject import Subject
from autotune.measure import memory, timing
from compiler.support.errors import summarize

_WARM_UPS = 2  # Inductor records its CUDA graphs in the second call, and replays them from the third.
_TIMING_SECONDS = 3.0
_OUT_OF_MEMORY = re.compile(r"out of memory|(failed to|can't) allocate memory", re.IGNORECASE)


def measure(name: str, backend: Backend, subject: Subject) -> Row:
    try:
        return _measure(name, backend, subject)
    except NoResultError as error:
        return Row(name, error.status, str(error))
    except Exception as error:
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps a backend's error in advice.
        if isinstance(cause, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(str(cause)):
            return Row(name, "out_of_memory", "It needs more memory than is free. Free some, or use a smaller batch.")
        return Row(name, "failed", summarize(cause, 300))


def _measure(name: str, backend: Backend, subject: Subject) -> Row:
    earlier_pools = pooled_bytes(subject.device)
    began = time.perf_counter()
    with backend(subject) as contender:
        if subject.device.type != "cpu":
            torch.accelerator.synchronize(subject.device)
        first_call = time.perf_counter() - began
        call = subject.repeatable(contender.model)
        with subject.protected():
            for _ in range(_WARM_UPS):
                call()
            steady = timing.time_calls({name: call}, subject.device, limit=_TIMING_SECONDS)[name]
            if (kept := contender.kept_bytes) is None:
                kept = max(pooled_bytes(subject.device) - earlier_pools, 0)
            peak = None if contender.has_own_allocator else memory.peak_bytes(call, subject.device, kept)
        verdict = subject.judge(contender.model)
    notes = contender.notes
    if contender.has_own_allocator:
        notes.append("Its peak memory is unknown: torch cannot see this runtime's own allocations.")
    is_unjudged = subject.is_random and not verdict.right
    if is_unjudged:
        notes.append("Its answer cannot be checked, because it draws other random numbers than eager.")
    problem = None if is_unjudged else verdict.problem
    return Row(
        name,
        "wrong" if problem else "ok",
        problem and f"{problem[0].upper()}{problem[1:]}.",
        first_call_s=first_call,
        steady_ms=steady.ms,
        steady_range_ms=(min(steady.samples), max(steady.samples)),
        peak_bytes=peak,
        error=None if is_unjudged else verdict.error,
        notes=tuple(notes),
    )
