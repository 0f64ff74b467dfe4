"""`python -m benchmarks`: reads the options, runs the measurements and reports them."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from autotune.search.budget import parse_seconds
from benchmarks import summary
from benchmarks.field import FIELD_WORKLOADS
from benchmarks.job import Job
from benchmarks.processes import Task, run_tasks
from benchmarks.results import Results, add_run_options, exiting_on_error, provenance, short_name
from benchmarks.workloads import MEMORY_WORKLOADS, WORKLOADS, find_workload
from compiler.ir.device import describe
from compiler.support.errors import UsageError
from compiler.support.units import figure

_INDUCTOR_MODES = ("reduce-overhead", "default", "max-autotune", "max-autotune-no-cudagraphs")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    device = describe(torch.device(options.device))
    stem = short_name(device)
    with exiting_on_error(parser):
        jobs = _jobs(options, options.output / f"{stem}{'-field' * options.field}.tuned.json")
        path = options.output / f"{stem}{_suffix(options)}.json"
        results = Results(path, device, provenance(options.commit) | {"frozen": options.freeze, "jobs": options.jobs})
    _run(jobs, options, results)
    return _report(results)


def _suffix(options: argparse.Namespace) -> str:
    """The end of the results file's name, which differs for each kind of run."""
    other_mode = options.inductor not in (None, _INDUCTOR_MODES[0])
    kinds = {"field": options.field, "unfrozen": not options.freeze, "startup": options.startup}
    kinds[options.inductor] = other_mode
    return "".join(f"-{kind}" for kind, applies in kinds.items() if applies)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time nbtune beside eager and Inductor.")
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME[=BUDGET]", help=f"MODULE:FUNCTION, or any of {', '.join(WORKLOADS)} (all)")
    add("--field", action="store_true", help="the fourteen models of other families, with files of their own")
    add("--budget", default="60", help="time to tune each workload (60 s)")
    add("--no-tune", dest="tune", action="store_false", help="measure the default plan, and --config as it is")
    add("--config", type=Path, help="the tuned-config file (OUTPUT/<gpu>.tuned.json)")
    add("--no-freeze", dest="freeze", action="store_false", help="freeze neither nbtune nor Inductor")
    add("--inductor", nargs="?", const=_INDUCTOR_MODES[0], choices=_INDUCTOR_MODES, help="time torch.compile too")
    add("--replay", action="store_true", help="time the config again in a new process")
    add("--memory", action="store_true", help="measure peak GPU memory against its limits")
    add("--profile", action="store_true", help="give the time of each kernel, and the share of unsupported ops")
    add("--startup", action="store_true", help="time only the way to the first answer, with empty and warm caches")
    add("--jobs", type=int, default=1, help="workloads that compile at once; timing and tuning take turns (1)")
    add_run_options(parser)
    return parser


def _jobs(options: argparse.Namespace, default_config: Path) -> list[Job]:
    if options.jobs < 1:
        raise UsageError(f"--jobs is {options.jobs}. Give 1 or more.")
    if options.memory and options.device != "cuda":
        raise UsageError("--memory measures a GPU's memory. Leave it out on a CPU.")
    if options.startup and (options.tune or options.replay or options.memory or options.profile):
        raise UsageError("--startup needs --no-tune, and takes none of --replay, --memory and --profile.")
    if options.config and not options.tune and not options.config.is_file():
        raise UsageError(f"{options.config} does not exist. Leave out --no-tune to create it.")
    jobs = {}
    every = FIELD_WORKLOADS if options.field else WORKLOADS | (MEMORY_WORKLOADS if options.memory else {})
    for request in options.names or every:
        name, _, own_budget = request.partition("=")
        find_workload(name)
        budget = parse_seconds(own_budget or options.budget) if options.tune else 0.0
        config = options.config or (default_config if budget else None)
        jobs[name] = Job(
            workload=name,
            device=options.device,
            freeze=options.freeze,
            budget=budget,
            config=config,
            inductor=options.inductor,
            replay=options.replay and config is not None,
            memory=options.memory,
            profile=options.profile,
            startup=options.startup,
        )
    if options.replay and not any(job.replay for job in jobs.values()):
        raise UsageError("--replay needs a config. Give --config, or leave out --no-tune.")
    return list(jobs.values())


def _run(jobs: list[Job], options: argparse.Namespace, results: Results) -> None:
    began = time.monotonic()

    def say(task: Task, text: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {task.workload}: {text}", flush=True)

    def on_figures(task: Task, figures: dict[str, Any]) -> None:
        results.add(task.workload, figures)
        if (ms := figures.get(f"{task.measurement}_ms")) is not None:
            say(task, f"{figures.get('plan', task.measurement)} {figure(ms)} ms")

    def on_failure(task: Task, reason: str) -> None:
        results.add_failure(task.workload, task.measurement, reason)
        say(task, f"{task.measurement} failed: {reason}")

    for start in range(0, len(jobs), options.jobs):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            batch = enumerate(jobs[start : start + options.jobs])
            tasks = [task for number, job in batch for task in job.tasks(options.timeout, Path(folder, str(number)))]
            run_tasks(tasks, on_figures, on_failure)


def _report(results: Results) -> int:
    for name, entry in results.measured.items():
        if details := summary.details(entry):
            print(name, *details, sep="\n  ")
    problems = [f"{name}: {problem}" for name, entry in results.measured.items() for problem in summary.problems(entry)]
    print(summary.table(results.measured), *problems, f"Wrote {results.path}", sep="\n")
    return 1 if problems else 0
