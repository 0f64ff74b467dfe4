"""`python -m benchmarks.generation`: tokens a second from transformers' `generate()`."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import nbtune
from autotune.measure.timing import time_calls
from autotune.report import progress
from benchmarks.generators import GENERATORS
from benchmarks.processes import Step, Task, Turns
from benchmarks.results import add_run_options, exiting_on_error, open_results
from benchmarks.subject import Subject
from benchmarks.workloads import find_workload
from compiler.capture.tracing_private import on_compile_end
from compiler.engine.background import background
from compiler.frontend import controller_of
from compiler.support.errors import UsageError

_PARTS = ("unfrozen", "untuned", "tuned")  # The last that is run gives the `nbtune_` figures.
STATIC_CACHE: dict[str, Any] = {"cache_implementation": "static"}
_TOP_P: dict[str, Any] = {"do_sample": True, "temperature": 0.8, "top_p": 0.9}
_MB = 1 << 20


class Writer(Subject):
    """A model that generates."""

    def __init__(self, name: str, options: argparse.Namespace, turns: Turns) -> None:
        super().__init__(name, options.device, turns)
        self.tokens = options.tokens

    def generate(self, model: Any, tokens: int | None = None, **options: Any) -> torch.Tensor:
        [prompt], tokens = self.inputs, tokens or self.tokens
        options = {"do_sample": False, "use_cache": True, "min_new_tokens": tokens, "max_new_tokens": tokens} | options
        if not prompt.is_floating_point():
            options |= {"pad_token_id": 0, "attention_mask": torch.ones_like(prompt)}
        return model.generate(prompt, **options)[:, -tokens:]

    def ms(self, model: Any, rounds: int = 5, **options: Any) -> float:
        self.enter(Step.TIME)
        return time_calls({"text": lambda: self.generate(model, **options)}, self.device, rounds)["text"].ms

    def rate(self, model: Any, rounds: int = 5, **options: Any) -> float:
        """Of the whole batch. The prompt's own pass counts too."""
        return 1e3 * self.tokens * len(self.inputs[0]) / self.ms(model, rounds, **options)

    def figures(self, name: str, model: Any, **options: Any) -> dict[str, float]:
        figures = {"tokens_per_s": self.rate(model, **options), "first_token_ms": self.ms(model, tokens=1, **options)}
        if self.device.type == "cuda":
            figures["compiling_peak_mb"] = torch.cuda.max_memory_reserved() / _MB
            self.release_memory()
            torch.cuda.reset_peak_memory_stats()
            self.generate(model, **options)
            figures["peak_mb"] = torch.cuda.max_memory_reserved() / _MB
        return {f"{name}_{key}": value for key, value in figures.items()}


def measure_ours(job: tuple[str, str, argparse.Namespace], turns: Turns) -> None:
    name, part, options = job
    writer, is_last = Writer(name, options, turns), part == max(options.parts, key=_PARTS.index)
    with tempfile.TemporaryDirectory() as folder:
        if part == "tuned":
            config = Path(folder) / "tuned.json"
            fast = nbtune.autotune(writer.model, budget=options.budget, freeze=True, strict=True, config=config)
        else:
            fast = nbtune.compile(writer.model, freeze=part == "untuned", strict=True)

        def before_the_search(event: progress.Progress) -> None:
            if part == "tuned" and event.phase == "measure" and controller_of(fast).step_programs:
                writer.enter(Step.TUNE)

        with progress.listening(before_the_search):
            ours = writer.generate(fast)
    if is_last:
        writer.generate(fast, **_TOP_P)
    background.wait()
    figures = writer.figures(part, fast)
    turns.record(**figures)
    if is_last:
        turns.record(
            **{key.replace(part, "nbtune"): value for key, value in figures.items()},
            plan=part,
            top_p_tokens_per_s=writer.rate(fast, **_TOP_P),
            calls=fast.report.calls,
            plans=[asdict(plan) for plan in fast.report.plans],
            notes=fast.report.notes,
            trials=fast.report.trials,
        )
        turns.record(
            # With random weights the best two logits are often within rounding, and all that follows then differs.
            equal_tokens=int((ours == writer.generate(writer.model)).all(0).cumprod(0).sum()),
            eager_tokens_per_s=writer.rate(writer.model, rounds=1),
        )


def measure_inductor(job: tuple[str, str, argparse.Namespace], turns: Turns) -> None:
    """Given a static cache on a GPU, transformers compiles the decoding step itself, with CUDA graphs."""
    writer = Writer(job[0], job[2], turns)
    on_compile_end(lambda event: turns.enter(Step.TIME))
    writer.generate(writer.model, **STATIC_CACHE)
    turns.record(**writer.figures("inductor", writer.model, **STATIC_CACHE))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=list(GENERATORS), help=f"workloads that generate ({', '.join(GENERATORS)})")
    add("--tokens", type=int, default=128, help="new tokens in each text (128)")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="each has a process and a copy of the model (all)")
    add("--budget", type=float, default=60, help="seconds of tuning (60)")
    add("--inductor", action="store_true", help="time torch.compile too")
    add("--jobs", type=int, default=1, help="workloads that compile at once; timing and tuning take turns (1)")
    add_run_options(parser)
    options = parser.parse_args(argv)
    with exiting_on_error(parser):
        for name in options.names:
            find_workload(name)
        if options.jobs < 1:
            raise UsageError(f"--jobs is {options.jobs}. Give 1 or more.")
        if options.inductor and options.device != "cuda":
            raise UsageError("transformers turns to Inductor only on a GPU. Leave out --inductor.")
    results = open_results(parser, options, "generation")
    parts = dict.fromkeys(options.parts, "ours") | ({"inductor": "inductor"} if options.inductor else {})
    seconds = options.timeout + options.budget
    for start in range(0, len(options.names), options.jobs):
        names = options.names[start : start + options.jobs]
        for name in names:
            results.add(name, {"tokens": options.tokens} | ({"budget": options.budget} if "tuned" in parts else {}))
        results.run(
            [
                Task(name, part, f"benchmarks.generation:measure_{whose}", (name, part, options), seconds)
                for name in names
                for part, whose in parts.items()
            ]
        )
    results.show()
    return int(any("failures" in entry for entry in results.measured.values()))


if __name__ == "__main__":
    sys.exit(main())
