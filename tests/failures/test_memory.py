"""When memory is short, nbtune does less and says so."""

import gc
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import nbtune
from compiler.verify.reference import Upcasting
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


@torch.no_grad()
def test_no_activation_waits_for_the_garbage_collector(freeze):
    """It does not run while a graph is recorded, and knows nothing of GPU memory at other times."""
    layers = [layer for _ in range(3) for layer in (nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8), nn.Softmax(0))]
    model, x = nn.Sequential(*layers).eval(), torch.randn(7, 8)

    def activations():
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        return [tensor for tensor in tensors if tensor.numel() == 7 * 24]

    gc.collect()
    gc.disable()
    try:
        fast = nbtune.compile(model, x, freeze=freeze, strict=True, executor="interpreter", target="sm75")
        fast(x)
        assert fast.report.library_calls and fast.report.triton_kernels
        assert not activations()
    finally:
        gc.enable()
