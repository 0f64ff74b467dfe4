"""`python -m benchmarks.sizes`: a stream of embedding requests of changing batch and length, from cold."""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import nbtune
from benchmarks.job import caches_in
from benchmarks.processes import Step, Task, Turns
from benchmarks.results import add_run_options, open_results
from benchmarks.service import BATCHES, LONGEST, SHORTEST, Service
from benchmarks.subject import check
from compiler.engine.background import background

WORKLOAD = "embedding-service"
_PARTS = ("eager", "cold", "up_to", "memory", "padding")
_MODES = ("default", "reduce-overhead")
_STALL_S = 0.1
_CHECKED = ((1, 9), (2, 33), (7, 50), (16, 21), (4, 131))
_PADDED = ((1, 37), (4, 70), (16, 101))


def _begin(options: argparse.Namespace, turns: Turns) -> Service:
    """From here on, the process has the machine to itself."""
    service = Service(options.device, options.layers, options.width, options.longest)
    service.synchronize()
    turns.enter(Step.TIME)
    return service


def _stream(service: Service, model: Callable[..., Any], options: argparse.Namespace) -> dict[str, Any]:
    seconds = service.serve(model, [service.next_request() for _ in range(options.cold + options.timed)])
    stalls = {str(number): each for number, each in enumerate(seconds) if each > _STALL_S}
    return {
        "ms": 1e3 * statistics.fmean(seconds[options.cold :]),
        "median_ms": 1e3 * statistics.median(seconds[options.cold :]),
        "cold_seconds": sum(seconds[: options.cold]),
        "stalls": len(stalls),
        "stall_seconds": dict(itertools.islice(stalls.items(), 32)),
    }


def _named(name: str, figures: dict[str, Any]) -> dict[str, Any]:
    return {f"{name}_{key}": value for key, value in figures.items()}


def _outcome(service: Service, fast: Any) -> dict[str, Any]:
    """What the stream's calls did, and then the worst error on fresh requests."""
    report = fast.report.to_dict()
    requests = [service.request(batch, min(length, service.longest)) for batch, length in _CHECKED]
    verdicts = [check(service.model, fast, request) for request in requests]
    worst = max(verdicts, key=lambda verdict: (not verdict.right, verdict.error))
    return {name: report[name] for name in ("calls", "events", "fallbacks", "notes")} | {
        "plans": [plan["inputs"] for plan in report["plans"]],
        "error": worst.error,
        "eager_error": worst.eager_error,
        "problem": worst.problem,
        "checked_calls": {kind: count - report["calls"][kind] for kind, count in fast.report.calls.items()},
    }


@torch.no_grad()
def measure_eager(options: argparse.Namespace, turns: Turns) -> None:
    service = _begin(options, turns)
    turns.record(**_named("eager", _stream(service, service.model, options)))


@torch.no_grad()
def measure_inductor(argument: tuple[argparse.Namespace, str], turns: Turns) -> None:
    options, mode = argument
    service = _begin(options, turns)
    figures = _stream(service, torch.compile(service.model, dynamic=True, mode=mode), options)
    turns.record(**{_key_of(mode): figures})


@torch.no_grad()
def measure_cold(options: argparse.Namespace, turns: Turns) -> None:
    service = _begin(options, turns)
    fast = nbtune.compile(service.model, freeze=True)
    turns.record(**_named("nbtune", _stream(service, fast, options)))
    turns.record(**_outcome(service, fast))
    if "memory" in options.parts:
        turns.record(reserved_mb=_reserved_mb(service, fast, options))
    if "padding" in options.parts:
        sizes = dict.fromkeys((batch, min(length, service.longest - 1)) for batch, length in _PADDED)
        turns.record(padding=[_padding(service, fast, *each, options.timed) for each in sizes])
    background.wait()  # Its work would disturb the next process's timing.


@torch.no_grad()
def measure_up_to(options: argparse.Namespace, turns: Turns) -> None:
    service, began = _begin(options, turns), time.perf_counter()
    small, largest = service.request(min(BATCHES), SHORTEST), service.request(max(BATCHES), service.longest)
    fast = nbtune.compile(service.model, small, freeze=True, up_to=largest)
    figures = {"compile_seconds": time.perf_counter() - began} | _stream(service, fast, options)
    turns.record(up_to=figures | _outcome(service, fast))
    background.wait()


def _reserved_mb(service: Service, fast: Any, options: argparse.Namespace) -> dict[str, float]:
    """By the number of requests so far."""
    served, reserved = options.cold + options.timed, {}
    for count in options.memory_at:
        served += len(service.serve(fast, (service.next_request() for _ in range(count - served))))
        reserved[str(served)] = torch.cuda.memory_reserved() / (1 << 20) if service.device.type == "cuda" else 0.0
    return reserved


def _padding(service: Service, fast: Any, batch: int, length: int, calls: int) -> dict[str, Any]:
    """The two lengths take turns, since many calls of one size in a row would get an exact plan."""
    pair = [service.request(batch, length), service.request(batch, length + 1)]
    for _ in range(3):
        service.serve(fast, pair * (calls // 6 + 2))
        background.wait()
    exact, eager_calls = nbtune.compile(service.model, pair[0], freeze=True), fast.report.calls["eager"]
    bucketed_seconds = service.serve(fast, pair * (calls // 2 + 1))[::2]
    return {
        "batch": batch,
        "length": length,
        "bucketed_ms": 1e3 * statistics.median(bucketed_seconds),
        "exact_ms": 1e3 * statistics.median(service.serve(exact, pair[:1] * calls)),
        "eager_calls": fast.report.calls["eager"] - eager_calls,
    }


def _key_of(mode: str) -> str:
    return f"inductor_{mode.replace('-', '_')}"


def _tasks(options: argparse.Namespace, empty_folder: Path) -> list[Task]:
    def task(name: str, function: str, argument: Any, **settings: str) -> Task:
        environment = caches_in(empty_folder / name) | settings
        return Task(WORKLOAD, name, f"benchmarks.sizes:measure_{function}", argument, options.timeout, environment)

    parts = {"cold" if part in ("memory", "padding") else part for part in options.parts}
    tasks = [task(part, part, options) for part in _PARTS if part in parts]
    modes = _MODES if options.inductor else ()
    return tasks + [task(_key_of(mode), "inductor", (options, mode), TORCHINDUCTOR_FREEZING="1") for mode in modes]


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    add = parser.add_argument
    add("--parts", nargs="*", choices=_PARTS, default=_PARTS, help="memory and padding carry on from cold (all)")
    add("--inductor", action="store_true", help="time torch.compile(dynamic=True) too, in two modes")
    add("--cold", type=int, default=600, help="requests before the timed ones (600)")
    add("--timed", type=int, default=300, help="requests whose mean is taken (300)")
    add("--memory-at", type=int, nargs="+", default=(1000, 10000), help="requests before each reading (1000 10000)")
    add("--layers", type=int, default=6, help="of the model (6)")
    add("--width", type=int, default=384, help="of the model, a multiple of 32 (384)")
    add("--longest", type=int, default=LONGEST, help=f"the most tokens in a text ({LONGEST})")
    add_run_options(parser)
    options = parser.parse_args(argv)
    if min(options.cold, options.timed, options.layers, options.width) < 1 or options.width % 32:
        parser.error("--cold, --timed, --layers and --width must be positive, and --width a multiple of 32")
    if not SHORTEST < options.longest <= 512:
        parser.error(f"--longest must be from {SHORTEST + 1} to 512")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sizes", description=__doc__)
    options = _parse(parser, argv)
    results = open_results(parser, options, "sizes")
    settings = {name: getattr(options, name) for name in ("cold", "timed", "layers", "width", "longest")}
    results.add(WORKLOAD, {"frozen": True, "stream": settings})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        results.run(_tasks(options, Path(folder)))
    entry = results.measured[WORKLOAD]
    if modes := {mode: entry[_key_of(mode)] for mode in _MODES if _key_of(mode) in entry}:
        best = min(modes, key=lambda mode: modes[mode]["ms"])
        results.add(WORKLOAD, {"inductor_mode": best} | _named("inductor", modes[best]))
    results.show()
    return int("failures" in entry or any(each.get("problem") for each in (entry, entry.get("up_to", {}))))


if __name__ == "__main__":
    sys.exit(main())
