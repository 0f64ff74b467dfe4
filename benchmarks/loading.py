"""Times a saved model from `load` to its first answer, in a process that has never seen the model's source."""

import time
from pathlib import Path
from typing import Any

import torch

import nbtune
from benchmarks.job import Job
from benchmarks.processes import Step, Turns
from compiler.support.paths import cache_dir


def _files() -> tuple[Path, Path]:
    """The saved model and its inputs, in the cache folder that a start-up run's processes share."""
    return cache_dir() / "saved.nbt", cache_dir() / "inputs.pt"


def leave_saved(fast: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    model_file, inputs_file = _files()
    model_file.parent.mkdir(parents=True, exist_ok=True)
    fast.save(model_file)
    torch.save(inputs, inputs_file)


def start_saved(job: Job, turns: Turns) -> None:
    turns.enter(Step.TIME_FROM_CONFIG)
    model_file, inputs_file = _files()
    inputs, began = torch.load(inputs_file), time.perf_counter()
    model = nbtune.load(model_file, strict=True)
    model(*inputs)
    if job.device == "cuda":
        torch.cuda.synchronize()
    seconds, report = time.perf_counter() - began, model.report
    turns.record(saved={"seconds": seconds, "phase_seconds": report.phase_seconds, "builds": report.builds})
