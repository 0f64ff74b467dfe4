"""`python -m benchmarks.precision`: what `precision=` gains over our own tuned 16-bit plan."""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import nbtune
from autotune.report import progress
from benchmarks.generation import STATIC_CACHE, Writer
from benchmarks.generators import GENERATORS
from benchmarks.processes import Step, Task, Turns
from benchmarks.profiling import kernel_times
from benchmarks.results import add_run_options, exiting_on_error, open_results
from benchmarks.subject import Subject
from benchmarks.workloads import find_workload
from compiler.capture.tracing_private import on_compile_end
from compiler.frontend import controller_of

Job = tuple[str, str | None, argparse.Namespace]
"""A workload, and its precision if any."""

CASES = {
    "llama-8b-8bit": ("llama-8b", "float8"),
    "llama-8b-int4": ("llama-8b", "int4"),
    "sd3-dit-1024px": ("sd3-dit-1024px", "float8"),
    "vit-b-b32": ("vit-b-b32", "float8"),
    "qwen3-0.6b-4k": ("qwen3-0.6b-4k", "float8"),
}
_TOP_KERNELS = 16
_STEP_OF_PHASE = {"narrow": Step.TIME, "race": Step.TUNE, "measure": Step.TUNE}


def _subject(job: Job, turns: Turns) -> Subject:
    name, _, options = job
    return Writer(name, options, turns) if name in GENERATORS else Subject(name, options.device, turns)


def _call(subject: Subject, model: Any, **options: Any) -> Any:
    return subject.generate(model, **options) if isinstance(subject, Writer) else model(*subject.inputs)


def _ms(subject: Subject, model: Any, **options: Any) -> float:
    subject.enter(Step.TUNE)
    return subject.ms(model, **options) if isinstance(subject, Writer) else subject.time(it=model)["it_ms"]


@torch.no_grad()
def measure_ours(job: Job, turns: Turns) -> None:
    (_, precision, options), subject = job, _subject(job, turns)
    narrow = {"precision": precision, "max_error": options.max_error} if precision else {}
    steps: list[Step] = []
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "tuned.json"
        fast = nbtune.autotune(subject.model, budget=options.budget, freeze=True, strict=True, config=config, **narrow)

        def take_turn(event: progress.Progress) -> None:
            compiled = controller_of(fast).step_programs if event.phase == "measure" else controller_of(fast).programs
            if isinstance(subject, Writer) and not compiled:
                return  # The decoding step comes after the prompt, and is searched with it.
            steps.append(_STEP_OF_PHASE.get(event.phase, Step.CAPTURE_FOR_TUNING if any(steps) else Step.COMPILE))
            subject.enter(steps[-1])

        with progress.listening(take_turn):
            _call(subject, fast)
    report, part = fast.report, "nbtune" if precision else "full"
    figures = {f"{part}_ms": _ms(subject, fast), f"{part}_trials": report.trials}
    if precision:
        figures["formats"] = [dict(Counter(layer.format for layer in each.layers)) for each in report.precision]
        figures |= {
            "error": max(each.chosen.error for each in report.precision) if report.precision else None,
            "notes": report.notes,
        }
    turns.record(**figures)
    if options.profile:
        times, launches = kernel_times(lambda: _call(subject, fast), subject.device)
        top = [{"name": name, "count": launches[name], "us": us} for name, us in list(times.items())[:_TOP_KERNELS]]
        turns.record(**{f"{part}_profile": {"total_us": sum(times.values()), "kernels": top}})


@torch.no_grad()
def measure_torchao(job: Job, turns: Turns) -> None:
    """Under `torch.compile` with CUDA graphs. For `generate()`, transformers calls that, given a static cache."""
    from torchao import quantization as ao

    subject = _subject(job, turns)
    if not isinstance(subject, Writer):
        # It would turn on Inductor's coordinate descent, which takes minutes on each of these models.
        config: Any = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)
    elif job[1] == "int4":
        config = ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d")
    else:
        config = ao.Int8WeightOnlyConfig()
    ao.quantize_(subject.model, config)
    subject.release_memory()
    options = STATIC_CACHE if isinstance(subject, Writer) else {}
    model = subject.model if options else torch.compile(subject.model, mode="reduce-overhead")
    on_compile_end(lambda event: turns.enter(Step.TUNE))  # Its first run picks launch settings by timing them.
    _call(subject, model, **options)
    turns.record(torchao_ms=_ms(subject, model, **options), torchao_config=type(config).__name__)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.precision", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"WORKLOAD=PRECISION, or any of {', '.join(CASES)} (all)")
    add("--budget", type=float, default=30, help="seconds of tuning, for each plan (30)")
    add("--max-error", type=float, default=100.0, help="wide, since random weights say nothing of quality (100)")
    add("--tokens", type=int, default=128, help="new tokens in each text (128)")
    add("--torchao", action="store_true", help="time torchao under torch.compile too")
    add("--profile", action="store_true", help="give the kernels that take most time")
    add_run_options(parser)
    options = parser.parse_intermixed_args(argv)
    cases = {name: CASES.get(name) or name.partition("=")[::2] for name in options.names or CASES}
    with exiting_on_error(parser):
        for workload, precision in cases.values():
            find_workload(workload)
            nbtune.compile(freeze=True, precision=precision, max_error=options.max_error)
    results = open_results(parser, options, "precision")

    def task(name: str, part: str, precision: str | None) -> Task:
        function = f"benchmarks.precision:measure_{'torchao' if part == 'torchao' else 'ours'}"
        return Task(name, part, function, (cases[name][0], precision, options), options.timeout + options.budget)

    firsts = {workload: name for name, (workload, _) in reversed(cases.items())}  # Its 16-bit plan serves the others.
    early, late = list[Task](), list[Task]()  # A large model's three plans would not fit on the GPU together.
    for name, (workload, precision) in cases.items():
        results.add(name, {"precision": precision, "max_error": options.max_error, "budget": options.budget})
        is_first = firsts[workload] == name
        parts: dict[str, str | None] = {"full": None} if is_first else {}
        parts |= dict.fromkeys(("nbtune", *["torchao"] * options.torchao), precision)
        tasks = early if is_first and workload in GENERATORS else late
        tasks += [task(name, *part) for part in parts.items()]
    results.run(early)
    results.run(late)
    for name, entry in results.measured.items():
        if (full := results.measured[firsts[cases[name][0]]].get("full_ms")) and entry["nbtune_ms"]:
            results.add(name, {"full_ms": full, "gain": full / entry["nbtune_ms"]})
    results.show()
    return int(any("gain" not in entry for entry in results.measured.values()))


if __name__ == "__main__":
    sys.exit(main())
