"""Times a call, traces it, and makes a profile of the two."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from autotune.api import example_of
from autotune.measure.memory import kept_bytes
from autotune.measure.timing import time_calls
from autotune.profiling.accounting import parts_of
from autotune.profiling.excerpts import sources_of
from autotune.profiling.peaks import peaks_of
from autotune.profiling.places import Line, ModulePaths
from autotune.profiling.recording import Recorder, Recording, check_not_profiling, has_profiled_gpu
from autotune.profiling.result import Profile
from autotune.profiling.subject import Subject
from autotune.profiling.tables import by_kernel, by_line, by_module, by_size
from autotune.profiling.tracer import MOST_MARKERS
from autotune.profiling.verdict import Circumstances, judge
from compiler.frontend import is_job
from compiler.frontend.validation import is_uninitialized
from compiler.ir.device import describe
from compiler.ir.serialization import dtype_name
from compiler.support.errors import UsageError
from compiler.support.source_files import short_name
from compiler.support.structure import tensors_in

_TIMING_SECONDS = 2.0
_TRACED_CALLS = 3  # The first pays for the profiler's own start.
_SLOW_MS = 300  # A slower call is traced once, since beside it the profiler's start is negligible.
_FLOATS = ("float16", "bfloat16", "float32", "float64")

_NOT_COMPILED = "The model is not compiled for these inputs yet, so this is its eager original."
_RUNS_EAGERLY = "The compiled model runs these inputs eagerly, so this is its original. Its report says why."
_OUTDATED = "{} has changed since it was imported, so its text is left out. Reload it, and build the model again."
_ONE_RUN = (
    "The code ran once, under the profiler, so the time includes the profiler's overhead and any first call's. "
    "A model's call that is profiled alone is warmed up, and timed without it."
)
_NOT_REPEATED = (
    "The call was made once, and for real, because {}. "
    "So the time includes the profiler's overhead and any first call's."
)
_IN_GRAPH = "A CUDA graph counts as the line that replays it. Profile the compiled model's call alone to see within."
_CUT_SHORT = f"After {MOST_MARKERS:,} lines had run, the rest of the time went to the outermost line."
_SLOWED = "An earlier profile has left this process's launches slower. Restart it for exact launch-bound times."
_NO_KERNELS = "torch's profiler saw no kernel on the GPU, so these are the host's times. CUPTI may be unavailable."
_UNSEEN = "Only the CPU and CUDA are profiled. For the work on {}, these figures are those of the host alone."


def profile(model: Any, inputs: Any = None, kwargs: Mapping[str, Any] | None = None) -> Profile:
    """Find where a call's time and memory go: by source line, by module and by kernel. Compiles nothing.

    The call is repeated on a copy of what it changes, or else made once. A compiled model is shown beside its original.

    Args:
        model: A module or a function, eager or compiled.
        inputs: A tensor, a tuple of arguments or a dict of keywords.
        kwargs: Keywords that go with the inputs.
    """
    if isinstance(model, type):
        raise UsageError(f"The model is the class {model.__name__}. Pass an instance of it: {model.__name__}(...).")
    if not callable(model):
        raise UsageError(f"The model is of type {type(model).__name__}. Pass it uncalled: profile(model, inputs).")
    subject = Subject(model, *(example_of(inputs, kwargs) or ((), {})))
    if is_uninitialized(subject.reachable):
        raise UsageError("The model has lazy layers with no weights yet. Call it once, then profile it.")
    recorder = recorder_for(subject, (), {})
    return profile_single_call(subject, recorder)[0] if subject.obstacle else profile_repeats(subject, recorder)


def recorder_for(subject: Subject, outer: tuple[Line, ...], variables: Mapping[str, object]) -> Recorder:
    """`outer` is the calling line; `variables` name the modules that a function uses."""
    holder = getattr(subject.model, "__self__", subject.model)
    paths = ModulePaths(subject.owner, subject.reachable.roots, vars(holder) if is_job(holder) else variables)
    return Recorder(subject.device if subject.device.type == "cuda" else None, paths, outer)


def profile_single_call(subject: Subject, recorder: Recorder) -> tuple[Profile, Any]:
    """Profile a call that cannot be repeated. Returns the profile and the call's result."""
    call = functools.partial(subject.model, *subject.args, **subject.kwargs)
    return _profile_once(call, subject.name, recorder, _NOT_REPEATED.format(subject.obstacle))


def profile_repeats(subject: Subject, recorder: Recorder) -> Profile:
    """Profile a repeatable call."""
    would_compile, calls, on_gpu = subject.would_compile, subject.calls(), recorder.gpu is not None
    profiles, was_slowed = {}, on_gpu and has_profiled_gpu()
    with subject.repeating():
        with_gradients = any(tensor.grad_fn for tensor in tensors_in(subject.repeated(calls["eager"])()))
        # All timing comes first, since on a GPU the profiler slows every later launch of its process.
        repeats = {name: subject.repeated(call) for name, call in calls.items()}
        timings = time_calls(repeats, subject.device, rounds=5, round_seconds=0.02, limit=_TIMING_SECONDS)
        for name, call in calls.items():
            ms = timings[name].ms
            count = 1 if ms > _SLOW_MS else _TRACED_CALLS
            record = functools.partial(recorder.record, call, calls=count, rewind=subject.rewind)
            recording, stepwise = record(stepwise=True), None
            if on_gpu and any(stretch.is_step for stretch in recording.call.stretches):
                real = record(stepwise=False)  # A CUDA graph's replay has the true times, but no lines.
                recording, stepwise = (real, recording) if _replays(real) else (recording, None)
            circumstances = Circumstances(recording.call.on_gpu, name == "compiled", with_gradients, subject.frozen)
            profiles[name] = _profile(subject.name, recorder, ms, recording, stepwise, circumstances)
            if stepwise and circumstances.compiled and (kept := kept_bytes(subject.programs)):
                profiles[name].peak_bytes = recording.call.peak_bytes + kept
    result = profiles.get("compiled", profiles["eager"])
    result.eager = profiles["eager"] if result.compiled else None
    result.notes += [_NOT_COMPILED] * would_compile + [_RUNS_EAGERLY] * subject.runs_eagerly
    result.notes += [_NO_KERNELS] * (on_gpu and not recording.call.on_gpu)
    result.notes += [_SLOWED] * (was_slowed and profiles["eager"].waiting_ms > profiles["eager"].ms / 4)
    unseen = {tensor.device.type for tensor in subject.reachable.tensors} - {"cpu", "cuda"}
    result.notes += map(_UNSEEN.format, sorted(unseen))
    return result


def profile_once(run: Callable[[], object], name: str, variables: Mapping[str, object]) -> tuple[Profile, Any]:
    """Profile one run of code whose effects must happen exactly once. Returns the profile and the run's result."""
    check_not_profiling()
    gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
    return _profile_once(run, name, Recorder(gpu, ModulePaths(None, (), variables)), _ONE_RUN)


def _profile_once(run: Callable[[], object], name: str, recorder: Recorder, why: str) -> tuple[Profile, Any]:
    results = []
    recording = recorder.record(lambda: results.append(run()), stepwise=recorder.gpu is None)
    ms = sum(stretch.us for stretch in recording.call.stretches) / 1e3
    profile = _profile(name, recorder, ms, recording, None, Circumstances(recording.call.on_gpu))
    profile.notes = [why, *profile.notes, *[_IN_GRAPH] * _replays(recording)]
    return profile, results[0]


def _replays(recording: Recording) -> bool:
    return any(kernel.in_graph for kernel in recording.call.kernels)


def _profile(
    name: str,
    recorder: Recorder,
    ms: float,
    recording: Recording,
    stepwise: Recording | None,
    circumstances: Circumstances,
) -> Profile:
    call = recording.call
    device = recorder.gpu if recorder.gpu and call.on_gpu else torch.device("cpu")
    parts = parts_of(call, 1e3 * ms, stepwise.call if stepwise else None)
    flops: Counter[str] = Counter()
    for part in parts:
        flops[part.work.dtype] += part.work.flops
    dtype = next((each for each, _ in flops.most_common() if each in _FLOATS), dtype_name(torch.get_default_dtype()))
    convolves = 2 * sum(part.work.flops for part in parts if "conv" in part.op) > flops.total()
    peaks, lines = peaks_of(device, dtype, convolves), by_line(parts, recorder.text)
    return Profile(
        name=name,
        device=describe(device).name,
        compiled=circumstances.compiled,
        ms=ms,
        traced_ms=(call.end - call.start) / 1e3,
        peak_bytes=(stepwise or recording).call.peak_bytes,
        lines=lines,
        modules=by_module(parts, recorder.paths.kinds),
        kernels=by_kernel(parts, peaks),
        roofline=by_size(parts),
        peaks=peaks,
        verdict=judge(parts, peaks, circumstances),
        notes=[_CUT_SHORT] * recording.is_cut_short + [*map(_OUTDATED.format, map(short_name, recorder.text.outdated))],
        sources=sources_of(lines, recorder.text),
        packed_trace=recording.packed_trace,
    )
