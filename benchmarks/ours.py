"""Measures nbtune on one workload: its default plan, its tuned plan, and that plan read back from the config."""

import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import nbtune
from autotune.config.errors import ConfigWarning
from autotune.config.store import update_file
from autotune.report import progress
from benchmarks.guards import guard_ms
from benchmarks.job import Job
from benchmarks.loading import leave_saved
from benchmarks.memory import MemoryMeter
from benchmarks.processes import Step, Turns
from benchmarks.profiling import record_profile
from benchmarks.subject import Subject

_UNTIMED_PHASES = ("eager", "capture", "plan", "build", "check")
_FROM_REPORT = ("mode", "triton_kernels", "library_calls", "fallbacks", "notes", "disabled")
_FROM_SEARCH = ("trials", "kernel_trials", "failed_trials", "search_seconds", "config_match")


@torch.no_grad()
def measure(job: Job, turns: Turns) -> None:
    subject = Subject(job.workload, job.device, turns)
    meter = MemoryMeter(subject) if job.memory else None
    fast = _measure_default_plan(job, subject, meter)
    if job.config is not None:
        del fast
        fast = _measure_tuned_plan(job, subject, meter)
    if not job.freeze:
        turns.record(guard_ms=guard_ms(subject, fast))
    if job.profile:  # Last, since the profiler slows every later launch of its process.
        record_profile(subject, fast)
    subject.release_memory()


@torch.no_grad()
def replay(job: Job, turns: Turns) -> None:
    subject = Subject(job.workload, job.device, turns)
    subject.enter(Step.COMPILE_FROM_CONFIG)
    fast, seconds = _prepare(nbtune.compile, subject, Step.TIME_FROM_CONFIG, config=job.config, freeze=job.freeze)
    turns.record(
        replay_ms=subject.time(replay=fast)["replay_ms"],
        replay_trials=fast.report.trials,
        replay_config_match=fast.report.config_match,
        replay_first_call_seconds=seconds,
    )


@torch.no_grad()
def start_cold(job: Job, turns: Turns) -> None:
    leave_saved(*_start(job, turns, "cold", Step.TIME))


@torch.no_grad()
def start_warm(job: Job, turns: Turns) -> None:
    """Time a warm start, and then a new model's, as when its cell is run again. With a config, that cell tunes."""
    _start(job, turns, "warm", Step.TIME_FROM_CONFIG)
    if job.config is None:
        _start(job, turns, "rerun", Step.TIME_FROM_CONFIG)
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copy(job.config, folder))
        _start(replace(job, config=copy), turns, "rerun", Step.TIME_FROM_CONFIG, partial(nbtune.autotune, budget=1))


def _start(
    job: Job, turns: Turns, name: str, step: Step, function: Callable[..., Any] = nbtune.compile
) -> tuple[Any, Any]:
    """Time from a constructed model to its first compiled answer, with the machine to itself."""
    subject = Subject(job.workload, job.device, turns)
    subject.enter(step)
    fast, seconds = _prepare(function, subject, step, config=job.config, freeze=job.freeze)
    report = fast.report.to_dict()
    figures = {key: report[key] for key in ("phase_seconds", "builds", "trials", "config_match")}
    turns.record(**{name: figures | {"seconds": seconds}})
    return fast, subject.inputs


def _measure_default_plan(job: Job, subject: Subject, meter: MemoryMeter | None) -> Any:
    if meter:
        meter.begin()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=ConfigWarning):
        # With no config at all, `compile` would use what the user has tuned before.
        empty = Path(folder, "empty.tuned.json")
        update_file(empty, lambda config: None)
        fast, seconds = _prepare(nbtune.compile, subject, Step.TIME, config=empty, freeze=job.freeze)
    if meter:
        meter.end("compile")
        meter.measure_call("default_call", fast, fast.report.prepared_bytes)
        subject.turns.record(memory=meter.figures())
    figures = _figures(subject, fast)
    subject.turns.record(
        **figures,
        plan="default",
        default_ms=figures["nbtune_ms"],
        default_problem=figures["problem"],
        first_call_seconds=seconds,
        phase_seconds=fast.report.phase_seconds,
    )
    return fast


def _measure_tuned_plan(job: Job, subject: Subject, meter: MemoryMeter | None) -> Any:
    subject.release_memory()
    subject.enter(Step.CAPTURE_FOR_TUNING)
    if meter:
        meter.begin()
    function, search = (nbtune.autotune, {"budget": job.budget}) if job.budget else (nbtune.compile, {})
    on_turn = meter.include_workers if meter else lambda: None
    fast, _ = _prepare(function, subject, Step.TUNE, on_turn, config=job.config, freeze=job.freeze, **search)
    if meter:
        meter.end("tuning")
        meter.measure_call("tuned_call", fast, fast.report.prepared_bytes)
        subject.turns.record(memory=meter.figures())
    subject.turns.record(**_figures(subject, fast), plan="tuned", budget=job.budget, rejections=_rejections(fast))
    return fast


def _rejections(fast: Any) -> dict[str, int]:
    """Why the search gave candidates no time."""
    trials = (trial for study in fast.report.studies.values() for trial in study.get_trials(deepcopy=False))
    return dict(Counter(trial.user_attrs["reason"] for trial in trials if trial.state.name == "PRUNED").most_common(20))


def _prepare(
    function: Callable[..., Any],
    subject: Subject,
    step: Step,
    on_turn: Callable[[], None] = lambda: None,
    **options: Any,
) -> tuple[Any, float]:
    """Compile beside the other processes, but wait for `step` before nbtune times anything itself."""

    def take_turn() -> None:
        subject.enter(step)
        on_turn()

    began = subject.turns.clock()
    with progress.listening(lambda event: None if event.phase in _UNTIMED_PHASES else take_turn()):
        fast = function(subject.model, subject.inputs, **options)
    take_turn()
    fast(*subject.inputs)
    return fast, subject.turns.clock() - began


def _figures(subject: Subject, fast: Any) -> dict[str, Any]:
    times, verdict, report = subject.time(eager=subject.model, nbtune=fast), subject.check(fast), fast.report.to_dict()
    accuracy = {"error": verdict.error, "eager_error": verdict.eager_error, "problem": verdict.problem}
    return times | accuracy | {name: report[name] for name in (*_FROM_REPORT, *_FROM_SEARCH)}
