"""`python -m benchmarks.fleet`: the same search on one Ray worker and on four, with recorded timings for GPUs."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import nbtune
from autotune.report.report import Report
from benchmarks.loopback import loopback_cluster

_LEAST_GAIN = 3.0


def example() -> tuple[nn.Module, torch.Tensor]:
    """A small model with the kinds of kernel that have recorded timings."""
    convolutions = [nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 64, 3, 2, 1), nn.ReLU()]
    rows = [nn.Flatten(2), nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)]
    return nn.Sequential(*convolutions, *rows).eval().half(), torch.randn(2, 32, 16, 16).half()


def search(address: str, trials: int) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        (model, x), path = example(), Path(folder, "tuned.json")
        return nbtune.autotune(model, x, None, trials, config=path, freeze=True, strict=True, workers=address).report


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--trials", type=int, default=150, help="in each search (150)")
    parser.add_argument("--many-cores", action="store_true", help="each worker builds eight kernels at once, not one")
    options = parser.parse_args(argv)
    station = f"benchmarks.recorded_station:{'ManyCoreStation' if options.many_cores else 'PacedStation'}"
    with loopback_cluster([1]) as cluster, mock.patch("autotune.fleet.cluster.STATION", station):
        one = search(cluster.address, options.trials)
        cluster.add_node(3)
        four = search(cluster.address, options.trials)
    print("| Workers | Kernel trials | Model trials | Seconds |\n|---|---|---|---|")
    for report in (one, four):
        counts = f"{report.fleet[0].workers} | {report.kernel_trials} | {report.model_trials}"
        print(f"| {counts} | {report.search_seconds:.1f} |")
    gain = one.search_seconds / four.search_seconds
    print(f"\nFour workers finish {gain:.2f} times sooner.")
    return int(gain < _LEAST_GAIN)


if __name__ == "__main__":
    sys.exit(main())
