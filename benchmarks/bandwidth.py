"""`python -m benchmarks.bandwidth`: the share of the GPU's memory bandwidth that memory-bound ops reach, untuned."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import nbtune
from autotune.measure.timing import time_calls
from benchmarks.results import add_run_options, open_results
from compiler.frontend import controller_of


def _last(batch: int, channels: int, *pixels: int) -> Callable[[str], Tensor]:
    return lambda device: torch.randn(batch, *pixels, channels, dtype=torch.float16, device=device).movedim(-1, 1)


def _first(*shape: int) -> Callable[[str], Tensor]:
    return lambda device: torch.randn(shape, dtype=torch.float16, device=device)


def _kept_last(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Eager gives a channels-first result, and a model's next layer would not need that transpose."""
    return lambda x: function(x).movedim(1, -1).contiguous()


_BILINEAR = partial(F.interpolate, scale_factor=2, mode="bilinear")
CASES: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[str], Tensor], int]] = {
    "layer norm": (lambda x: F.layer_norm(x, x.shape[-1:]), _first(65_536, 1024), 1),
    "instance norm, channels-last": (_kept_last(F.instance_norm), _last(2, 32, 96, 96, 96), 2),
    "group norm, channels-last": (_kept_last(lambda x: F.group_norm(x, 32)), _last(2, 128, 512, 512), 2),
    "group norm, channels-first": (lambda x: F.group_norm(x, 32), _first(2, 128, 512, 512), 2),
    "batch norm, channels-last": (lambda x: F.batch_norm(x, None, None, training=True), _last(64, 64, 112, 112), 2),
    "softmax over a vocabulary": (lambda x: x.softmax(-1), _first(512, 151_936), 2),
    "argmax over a vocabulary": (lambda x: x.argmax(-1), _first(512, 151_936), 1),
    "sum of one long row": (lambda x: x.sum(dtype=torch.float32), _first(1 << 26), 1),
    "nearest, channels-last": (partial(F.interpolate, scale_factor=2), _last(8, 128, 128, 128), 1),
    "bilinear, channels-last": (_BILINEAR, _last(8, 128, 128, 128), 1),
    "bilinear, channels-first": (_BILINEAR, _first(8, 128, 128, 128), 1),
}
"""Each op, its input, and how often that must be read: twice where a row's statistics come before its outputs."""


def _replay(function: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], Any]:
    """The kernels alone, without the copies that a call makes."""
    [program] = controller_of(nbtune.compile(lambda x: function(x), x, strict=True)).programs
    return graph.replay if (graph := program.executable.graph) else partial(program, [x])


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.bandwidth", description=__doc__)
    add_run_options(parser)
    options = parser.parse_args(argv)
    device = torch.device(options.device)
    results = open_results(parser, options, "bandwidth")
    for name, (function, make, reads) in CASES.items():
        x = make(options.device)
        moved = reads * x.nbytes + function(x).nbytes
        source, target = torch.randint(256, (2, moved // 2), dtype=torch.uint8, device=device)
        calls: dict[str, Callable[[], Any]] = {"eager": partial(function, x), "copy": partial(target.copy_, source)}
        calls["nbtune"] = _replay(function, x)
        figures = {f"{each}_ms": timing.ms for each, timing in time_calls(calls, device).items()}
        results.add(name, figures | {"moved_mb": moved / 2**20})
        print(f"{name}: {figures['copy_ms'] / figures['nbtune_ms']:.0%} of a copy's bandwidth", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
