"""`python -m benchmarks.training`: the time and memory of a whole optimiser step under bfloat16 autocast."""

import argparse
import itertools
import math
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

import nbtune
from autotune.measure.timing import time_calls
from autotune.report import progress
from benchmarks.processes import Step, Task, Turns
from benchmarks.profiling import kernel_times
from benchmarks.results import add_run_options, exiting_on_error, open_results
from benchmarks.trainees import TRAINEES, find_trainee
from compiler.capture.tracing_private import on_compile_end
from compiler.support.errors import UsageError
from compiler.support.memory import recover_memory

Job = tuple[str, argparse.Namespace]

_BATCHES = 4
_LOSS_GAP = 0.05  # Of the first loss. Rounding alone lets two runs drift apart.
_TOP_KERNELS = 30
_FROM_REPORT = ("error", "eager_error", "triton_kernels", "library_calls", "notes", "fallbacks", "mode", "calls")
_MB = 1 << 20


class _Trainer:
    """Its figures' names start with `part`."""

    def __init__(self, part: str, job: Job, turns: Turns) -> None:
        self._part, self._options, self._turns, self.device = part, job[1], turns, torch.device(job[1].device)
        torch.manual_seed(0)
        self._trainee = trainee = find_trainee(job[0])()
        self.model: Any = trainee.model.to(self.device).train()
        self.batches = [[each.to(self.device) for each in trainee.batch()] for _ in range(_BATCHES)]
        self._trained = [each for each in self.model.parameters() if each.requires_grad]
        self._optimizer = trainee.optimizer(self._trained)
        self._restart_peak()

    def passes(self, inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16):
            loss = self._trainee.loss(self.model, inputs, labels)
        loss.backward()
        return loss.detach()

    def step(self, inputs: Tensor, labels: Tensor) -> Tensor:
        loss = self.passes(inputs, labels)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    def gradient(self) -> Tensor:
        torch.manual_seed(1)
        self.passes(*self.batches[0])
        gradient = torch.cat([each.grad.flatten().cpu() for each in self._trained if each.grad is not None])
        self._optimizer.zero_grad()
        self._restart_peak()
        return gradient

    def train(self, step: Callable[..., Tensor], count: int) -> None:
        """The first steps compile, and Inductor records its CUDA graphs in the second."""
        torch.manual_seed(2)
        batches, began = itertools.cycle(self.batches), self._turns.clock()
        with self.racing_alone():
            losses = [float(step(*next(batches))) for _ in range(3)]
        self.record(first_steps_seconds=self._turns.clock() - began)
        self.record_peak("compiling_peak_mb")
        losses += [float(step(*next(batches))) for _ in range(count - 3)]
        self.record_peak("peak_mb")
        self.record(losses=losses)

    def racing_alone(self) -> AbstractContextManager[Any]:
        """A busy GPU would spoil the timing of the defaults."""
        phases: set[str] = set()

        def take_turn(event: progress.Progress) -> None:
            phases.add(event.phase)
            if "race" in phases:
                self._turns.enter(Step.TIME if event.phase == "race" else Step.CAPTURE_FOR_TUNING)

        return progress.listening(take_turn)

    def time(self, **calls: Callable[..., Any]) -> None:
        self._turns.enter(Step.TUNE)
        bound = {name: lambda call=call: call(*self.batches[0]) for name, call in calls.items()}
        self._turns.record(**{name: each.ms for name, each in time_calls(bound, self.device, 5, 0.12).items()})

    def passes_alone(self, inputs: Tensor, labels: Tensor) -> None:
        self.passes(inputs, labels)
        self._optimizer.zero_grad()

    def record(self, **figures: Any) -> None:
        self._turns.record(**{f"{self._part}_{name}": value for name, value in figures.items()})

    def record_peak(self, name: str) -> None:
        if self.device.type == "cuda":
            self.record(**{name: torch.cuda.max_memory_reserved() / _MB})
        self._restart_peak()

    def _restart_peak(self) -> None:
        recover_memory(self.device)
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()


def measure_eager(job: Job, turns: Turns) -> None:
    trainer = _Trainer("eager", job, turns)
    trainer.train(trainer.step, job[1].steps)
    trainer.time(eager_ms=trainer.step, eager_passes_ms=trainer.passes_alone)


def measure_nbtune(job: Job, turns: Turns) -> None:
    """The whole step is compiled."""
    trainer, options = _Trainer("nbtune", job, turns), job[1]
    step = nbtune.compile(trainer.step, disable=options.disable)
    trainer.train(step, options.steps)
    report = step.report.to_dict()
    turns.record(**{key: report[key] for key in _FROM_REPORT})
    trainer.time(nbtune_ms=step)
    if options.profile:
        times, launches = kernel_times(lambda: step(*trainer.batches[0]), trainer.device)
        top = [{"name": name, "count": launches[name], "us": us} for name, us in list(times.items())[:_TOP_KERNELS]]
        turns.record(profile={"total_us": sum(times.values()), "kernels": top})


def measure_model(job: Job, turns: Turns) -> None:
    """Only the model is compiled."""
    trainer = _Trainer("model", job, turns)
    theirs = trainer.gradient()
    trainer.model = nbtune.compile(trainer.model, disable=job[1].disable)
    with trainer.racing_alone():
        gap = float((trainer.gradient() - theirs).norm() / theirs.norm())
    turns.record(
        gradient_gap=gap, model_eager_error=trainer.model.report.eager_error, model_mode=trainer.model.report.mode
    )
    trainer.train(trainer.step, job[1].steps)
    trainer.time(model_ms=trainer.step, nbtune_passes_ms=trainer.passes_alone)


def measure_inductor(job: Job, turns: Turns) -> None:
    """At its best, as in `benchmarks.inductor`: with CUDA graphs, channels-last weights and cuDNN's own search."""
    torch.backends.cudnn.benchmark = True
    trainer = _Trainer("inductor", job, turns)
    trainer.model = torch.compile(trainer.model.to(memory_format=torch.channels_last), mode="reduce-overhead")
    on_compile_end(lambda event: turns.enter(Step.TIME))  # Its first run times kernels, which a busy GPU would spoil.
    trainer.train(trainer.step, 6)
    trainer.time(inductor_ms=trainer.step, inductor_passes_ms=trainer.passes_alone)


def _loss_gap(entry: dict[str, Any]) -> float:
    """The larger of the two ways of compiling."""
    theirs = entry["eager_losses"]
    runs = [entry[f"{part}_losses"] for part in ("nbtune", "model")]
    if any(None in losses for losses in (theirs, *runs)):
        return math.inf
    return max(statistics.fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True)) for ours in runs) / theirs[0]


def _problems(entry: dict[str, Any]) -> list[str]:
    found = [f"{name} failed: {reason}" for name, reason in entry.get("failures", {}).items()]
    if "eager" in (entry.get("mode"), entry.get("model_mode")):
        found.append("the model ran eagerly")
    if "loss_gap" in entry and (entry["loss_gap"] is None or entry["loss_gap"] > _LOSS_GAP):
        found.append("the losses do not follow eager's")
    if "gradient_gap" in entry and (
        (gap := entry["gradient_gap"]) is None or gap > 3 * (entry["model_eager_error"] or 0)
    ):
        found.append("the gradients are further from eager's than eager's own error explains")
    return found


def _show(name: str, entry: dict[str, Any]) -> None:
    figures = [f"{key} {value:.3g}" for key, value in sorted(entry.items()) if isinstance(value, float | int)]
    print(name, *figures, *entry.get("notes", ()), *entry.get("fallbacks", ()), sep="\n  ")
    for kernel in entry.get("profile", {}).get("kernels", ()):
        print(f"  {kernel['us']:8.0f} us {kernel['count']:4.0f} x {kernel['name']}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"MODULE:FUNCTION, or any of {', '.join(TRAINEES)} (all)")
    add("--steps", type=int, default=200, help="steps whose losses are compared with eager's (200)")
    add("--inductor", action="store_true", help="time torch.compile too")
    add("--profile", action="store_true", help="give the kernels that take most of our step")
    add("--disable", action="append", default=[], metavar="FUSION", help="leave a fusion off")
    add("--jobs", type=int, default=1, help="workloads that compile at once; timing takes turns (1)")
    add_run_options(parser)
    options = parser.parse_intermixed_args(argv)
    names = options.names or list(TRAINEES)
    with exiting_on_error(parser):
        for name in names:
            find_trainee(name)
        if options.jobs < 1 or options.steps < 4:
            raise UsageError("Give --jobs 1 or more, and --steps 4 or more.")
    results = open_results(parser, options, "training")
    parts = ("eager", "nbtune", "model", *["inductor"] * options.inductor)
    for start in range(0, len(names), options.jobs):
        pairs = itertools.product(names[start : start + options.jobs], parts)
        results.run(
            [
                Task(name, part, f"benchmarks.training:measure_{part}", (name, options), options.timeout)
                for name, part in pairs
            ]
        )
    for name, entry in results.measured.items():
        if all(f"{part}_losses" in entry for part in parts):
            results.add(name, {"loss_gap": _loss_gap(entry)})
        _show(name, entry)
    problems = [f"{name}: {problem}" for name, entry in results.measured.items() for problem in _problems(entry)]
    print(*problems, f"Wrote {results.path}", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
