"""The zoo's command line."""

from __future__ import annotations

import argparse
import functools
import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.zoo import models
from benchmarks.zoo.outcome import Outcome, summary, totals
from benchmarks.zoo.workers import run_all
from compiler.ir.device import TARGETS
from compiler.support.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    """1 if any model is wrong or crashes."""
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        names = models.select(options.names)
    except UsageError as error:
        parser.error(str(error))
    if options.list:
        print("\n".join(names))
        return 0
    if options.jobs < 1 or options.timeout <= 0:
        parser.error("--jobs and --timeout must be positive.")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("There is no GPU. Use --device cpu.")
    dtype = options.dtype or ("float16" if options.device == "cuda" else "float32")
    trial = functools.partial(_try_model, options.device, dtype, options.target, not options.one_size)
    setting = {"device": options.device, "dtype": dtype, "target": options.target, "torch": torch.__version__}
    began, outcomes = time.monotonic(), []
    for outcome in run_all(trial, names, options.jobs, options.timeout):
        outcomes.append(outcome)
        print(outcome, flush=True)
        if options.json:
            _write(options.json, setting, outcomes)
    print(f"\n{summary(outcomes)}\nIt took {time.monotonic() - began:.0f} s.")
    return int(any(each.status in ("wrong", "crashed") for each in outcomes))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.zoo", description="Compile one small model of each family.")
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a model, a library or a glob (default: all)")
    add("--list", action="store_true", help="print the models' names")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=("float16", "bfloat16", "float32"), help="default: float16 on a GPU, and else float32")
    add("--target", choices=list(TARGETS), help="on a CPU, also build the kernels for this GPU")
    add("--one-size", action="store_true", help="try each model at its first size only, and not at three")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="worker processes (default: %(default)s)")
    add("--timeout", type=float, default=180, help="seconds for each model (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="write the results here, as they come")
    return parser


def _try_model(device: str, dtype: str, target: str | None, resizes: bool, name: str) -> Outcome:
    from benchmarks.zoo.trial import Conditions, try_model  # Only the workers need the compiler.

    return try_model(name, Conditions(device, getattr(torch, dtype), target, resizes))


def _write(path: Path, setting: dict[str, str], outcomes: list[Outcome]) -> None:
    data = setting | {"totals": totals(outcomes), "models": [asdict(each) for each in outcomes]}
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.part")  # A run that is cut off leaves a whole file.
    draft.write_text(json.dumps(data, indent=1) + "\n")
    draft.replace(path)
