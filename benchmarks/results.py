"""The results file of one kind of device, written anew as each figure arrives."""

import argparse
import contextlib
import json
import math
import platform
import re
import subprocess
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import nbtune
from benchmarks.processes import Task, run_tasks
from compiler.ir.device import Device, describe
from compiler.support.errors import UsageError
from compiler.support.files import replace_atomically

_ALWAYS_PRESENT = ("eager_ms", "inductor_ms", "nbtune_ms", "error", "eager_error")


class Results:
    """Updates a results file. A workload's entry is replaced whole, so no ratio spans two runs; others are kept."""

    def __init__(self, path: Path, device: Device, provenance: dict[str, Any]) -> None:
        self.path = path
        self.measured: dict[str, dict[str, Any]] = {}
        self._device = device
        self._provenance = provenance
        path.parent.mkdir(parents=True, exist_ok=True)
        self._read()

    def add(self, workload: str, figures: dict[str, Any]) -> None:
        self._entry(workload).update(_rounded(figures))
        data = {"device": self._device.name, "workloads": self._read() | {workload: self.measured[workload]}}
        replace_atomically(self.path, f"{json.dumps(data, indent=1, sort_keys=True)}\n".encode())

    def add_failure(self, workload: str, measurement: str, reason: str) -> None:
        self.add(workload, {"failures": self._entry(workload).get("failures", {}) | {measurement: reason}})

    def run(self, tasks: Sequence[Task]) -> None:
        run_tasks(
            tasks,
            lambda task, figures: self.add(task.workload, figures),
            lambda task, reason: self.add_failure(task.workload, task.measurement, reason),
        )

    def show(self) -> None:
        for name, entry in self.measured.items():
            print(name, *(f"  {key}: {value}" for key, value in entry.items() if value is not None), sep="\n")
        print(f"Wrote {self.path}")

    def _entry(self, workload: str) -> dict[str, Any]:
        return self.measured.setdefault(workload, dict.fromkeys(_ALWAYS_PRESENT) | self._provenance)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.path.read_bytes())["workloads"])
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{self.path} is not a results file. Move it away, or choose another --output.") from None


def add_run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--timeout", type=float, default=600, help="seconds that a process may run, beyond any budget (600)")
    add("--output", type=Path, default=Path(__file__).parent / "results", help="the folder of the results file")
    add("--commit", help="the commit to record, where git cannot tell")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")


def open_results(parser: argparse.ArgumentParser, options: argparse.Namespace, kind: str) -> Results:
    """`<gpu>-KIND.json`, for a command that has the options above."""
    device = describe(torch.device(options.device))
    with exiting_on_error(parser):
        return Results(options.output / f"{short_name(device)}-{kind}.json", device, provenance(options.commit))


@contextlib.contextmanager
def exiting_on_error(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except (UsageError, OSError) as error:
        parser.exit(2, f"{error}\n")


def short_name(device: Device) -> str:
    """`h100` for NVIDIA H100 80GB HBM3, and `rtx-4090` for NVIDIA GeForce RTX 4090."""
    if not device.is_gpu:
        return "cpu"
    words = []
    for word in re.findall(r"[a-z0-9]+", device.name.lower()):
        if word not in ("nvidia", "geforce", "tesla", "amd", "instinct"):
            words.append(word)
        if re.search(r"\d", word):
            break
    return "-".join(words) or "gpu"


def provenance(commit: str | None) -> dict[str, Any]:
    libraries = ("torch", "triton", "optuna", "torchvision", "timm", "transformers", "diffusers", "spandrel")
    versions = {"python": platform.python_version(), "nbtune": nbtune.__version__, "cuda": torch.version.cuda}
    versions |= {name: found.version for name in libraries for found in [*metadata.distributions(name=name)][:1]}
    return {"date": datetime.now(UTC).date().isoformat(), "commit": commit or _commit(), "versions": versions}


def _commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


def _rounded(value: Any) -> Any:
    """Four digits, which is more than a timing has, and no infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value
