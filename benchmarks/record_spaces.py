"""Time every feasible candidate of three kernels on this GPU, for replaying the search without one.

python -m benchmarks.record_spaces [--output FOLDER] [--most 200]
"""

from __future__ import annotations

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autotune.config.entries import library_versions
from autotune.search.space import SearchSpace
from autotune.workers import Outcome, Worker
from autotune.workers.local import LocalWorker
from benchmarks.replay_search import RECORDED
from compiler.engine.choosing import start_builds
from compiler.engine.settings import Settings
from compiler.frontend import compile_model, controller_of
from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device, describe
from compiler.kernels.candidate import Candidate


def examples() -> Iterator[tuple[str, nn.Module, tuple[int, ...]]]:
    convolution = nn.Conv2d(256, 256, 3, padding=1, bias=False)
    yield "convolution", nn.Sequential(convolution, nn.BatchNorm2d(256), nn.ReLU()), (1, 256, 14, 14)
    yield "matmul", nn.Sequential(nn.Linear(768, 3072), nn.GELU()), (512, 768)
    yield "reduction", nn.LayerNorm(768), (4096, 768)


def spec_of(kind: str, model: nn.Module, shape: tuple[int, ...]) -> KernelSpec:
    example = torch.randn(shape, device="cuda", dtype=torch.half)
    if example.dim() == 4:
        example = example.contiguous(memory_format=torch.channels_last)
    fast = compile_model(model.eval().cuda().half(), Settings(freeze=True, strict=True))
    controller = controller_of(fast)
    controller.compilation.prepare((example,), {})
    return next(spec for spec, _ in controller.programs[0].executable.plan.tunable() if spec.kind == kind)


def narrowed(space: SearchSpace, most: int) -> SearchSpace:
    """Drop the outermost knob values that the cost model likes least, until few enough candidates are left."""
    variants = {variant: dict(knobs) for variant, knobs in space.variants.items()}
    left = list(space)
    liked = Counter((each.variant, *setting) for each in space.suggestions for setting in each.settings)
    default = {(space.suggestions[0].variant, *setting) for setting in space.suggestions[0].settings}
    while len(left) > most:
        largest = Counter(candidate.variant for candidate in left).most_common(1)[0][0]
        ends = {
            (largest, name, value)
            for name, values in variants[largest].items()
            if len(values) > 1
            for value in (values[0], values[-1])
        }
        # A knob's last two values go last, so that it stays a knob.
        end = min(ends - default, key=lambda end: (len(variants[largest][end[1]]) == 2, liked[end], end))
        _, name, dropped = end
        variants[largest][name] = tuple(value for value in variants[largest][name] if value != dropped)
        left = [each for each in left if each.variant != largest or each.knobs[name] != dropped]
    return SearchSpace(variants, [each for each in space.suggestions if each in left], space.objection)


def time_all(
    spec: KernelSpec, builds: dict[Candidate, list[Future[Any]]], worker: Worker
) -> dict[Candidate, float | None]:
    outcomes: dict[Candidate, Future[Outcome]] = {}
    times: dict[Candidate, float | None] = dict.fromkeys(builds)
    for candidate, futures in builds.items():
        if error := next(filter(None, (future.exception() for future in futures)), None):
            print(f"  {candidate}: {error}")
        else:
            outcomes[candidate] = worker.submit(spec, candidate)
    for candidate, future in outcomes.items():
        outcome = future.result()
        if outcome.untestable:
            raise SystemExit(f"{spec.label} cannot be timed: {outcome.reason}")
        if outcome.time_us is None:
            print(f"  {candidate}: {outcome.reason}")
        else:
            times[candidate] = round(outcome.time_us, 3)
    return times


def write(
    path: Path, spec: KernelSpec, device: Device, space: SearchSpace, times: dict[Candidate, float | None]
) -> None:
    recording = {
        "device": device.name,
        "versions": library_versions(),
        "label": spec.label,
        "sizes": spec.sizes,
        "spaces": space.variants,
        "suggestions": [str(candidate) for candidate in space.suggestions],
        "times_us": {str(candidate): time for candidate, time in times.items()},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(recording, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=RECORDED)
    parser.add_argument("--most", type=int, default=200, help="the most candidates for one kernel")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() or arguments.most < 10:
        parser.error("this needs a GPU, and room for at least 10 candidates")
    began, device = time.monotonic(), describe(torch.device("cuda"))
    with closing(LocalWorker()) as worker:
        specs = [spec_of(*example) for example in examples()]
        spaces = [narrowed(SearchSpace.of(spec, device), arguments.most) for spec in specs]
        builds = [
            {candidate: start_builds(spec, candidate, device) for candidate in space}
            for spec, space in zip(specs, spaces, strict=True)
        ]
        for spec, space, started in zip(specs, spaces, builds, strict=True):
            times = time_all(spec, started, worker)
            write(arguments.output / f"{spec.kind}.json", spec, device, space, times)
            best = min(filter(None, times.values()), default=None)
            print(f"{spec.kind}: {len(times)} candidates, best {best} us, default {times[space.suggestions[0]]} us")
            print(f"  done at {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
