"""When memory is short, nbtune does less and says so."""

import json
import subprocess
import sys

import pytest
import torch

import nbtune
from compiler.reference import Upcasting
from tests.models.support import assert_right


def test_checks_that_run_out_of_memory_are_left_out(monkeypatch):
    def exhausted(*arguments, **keywords):
        raise torch.OutOfMemoryError("CUDA out of memory")

    example, x = torch.randn(2, 8)
    with monkeypatch.context() as patch:
        patch.setattr(Upcasting, "__torch_dispatch__", exhausted)
        fast = nbtune.compile(torch.tanh, example, strict=True, executor="interpreter")
    assert_right(fast, torch.tanh, x)
    assert (fast.report.triton_kernels, fast.report.fallbacks) == (1, [])
    for skipped in ("too short to check tanh", "too short to check the plan", "too little memory"):
        assert any(skipped in note for note in fast.report.notes)


@pytest.mark.gpu
def test_a_real_limit_costs_checks_or_the_cuda_graph_but_no_kernel(pytestconfig):
    command = [sys.executable, "-m", "tests.failures.short_of_memory"]
    finished = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    outcomes = json.loads(finished.stdout.splitlines()[-1])
    assert all(outcome["kernels"] and not outcome["fallbacks"] for outcome in outcomes.values()), outcomes
    notes = {name: " ".join(outcome["notes"]) for name, outcome in outcomes.items()}
    assert "too short to check" in notes["checking"] and "too little memory" in notes["checking"]
    assert "not as a CUDA graph: memory is short" in notes["recording"]
    assert "memory" not in notes["afterwards"].lower()
