"""A build process that dies costs a kernel only if it dies on that kernel again."""

import pytest
import torch

from compiler.build import pool
from compiler.ir.device import TARGETS
from compiler.kernels.source import KernelSource, Parameter
from compiler.support.errors import KernelError


@pytest.mark.parametrize("deaths", [1, 2])
def test_a_build_is_tried_again_once(monkeypatch, deaths):
    start, starts = pool._Server._start, []

    def start_and_kill():
        starts.append(process := start())
        if len(starts) <= deaths:
            process.kill()
        return process

    monkeypatch.setattr(pool._Server, "_start", staticmethod(start_and_kill))
    monkeypatch.setattr(pool, "_IDLE_S", 0.1)
    text = f"@triton.jit\ndef mark(out):\n    tl.store(out, {deaths})\n"
    source = KernelSource("mark", text, (Parameter("out", "output", 0, torch.int32),), 1, 1, 1)
    built = pool._Pool().submit(source, TARGETS["sm90"])
    assert isinstance(built.exception(), KernelError) if deaths == 2 else built.result()["code"]
    assert len(starts) == 2
