"""A CUDA graph's memory is freed with its plan, and a failed recording leaves the process as it was."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from compiler.kernels.candidate import Choices
from compiler.runtime.cuda_graph import CudaGraph, Workspace
from tests.support import Compiled


def test_a_plan_that_lost_is_freed_without_a_collection(device):
    program = Compiled(torch.tanh, [torch.randn(8, device=device)], device).program
    gc.disable()
    try:
        loser = weakref.ref(program.assemble(Choices()))
        assert loser() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_after_a_failed_recording_memory_is_freed_and_random_numbers_are_drawn():
    device = torch.device("cuda", torch.cuda.current_device())
    with pytest.raises(RuntimeError):
        CudaGraph(lambda *_: [torch.empty(1 << 28, device=device).sum().item()], device, Workspace())
    assert gc.isenabled() and torch.rand(4, device=device).max() < 1
    gc.collect()
    torch.empty(1 << 28, device=device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() < 1 << 30
    assert CudaGraph(lambda *_: [torch.ones(2, device=device)], device, Workspace()).outputs


@pytest.mark.gpu
def test_a_recorded_product_outlives_the_workspace_that_torch_keeps_for_cublas():
    left, right = torch.randn(2, 64, 1 << 16, device="cuda", dtype=torch.half)  # So deep that cuBLAS splits it.

    def run(block, side):
        return [left @ right.T]

    recording, wanted = CudaGraph(run, left.device, Workspace(), warm_up=run), left @ right.T
    torch._C._cuda_clearCublasWorkspaces()  # As Inductor does whenever it records.
    torch.cuda.empty_cache()
    bystanders = [torch.zeros(1 << 23, device="cuda") for _ in range(4)]
    recording.replay()
    assert torch.equal(recording.outputs[0], wanted) and not any(each.any() for each in bystanders)


@pytest.mark.parametrize(
    ("error", "reason"),
    [(torch.OutOfMemoryError(), "memory is short"), (RuntimeError("not while capturing"), "an op waits for the GPU")],
)
def test_a_plan_that_cannot_be_recorded_runs_all_the_same_and_says_why(error, reason, monkeypatch):
    x = torch.randn(8)
    compiled = Compiled(torch.tanh, [x], "cpu")
    compiled.executable.uses_graph = True
    monkeypatch.setattr("compiler.engine.passes.CudaGraph", mock.Mock(side_effect=error))
    compiled.executable.release()
    assert not compiled.executable.passes().graphs
    torch.testing.assert_close(compiled(x), [x.tanh()])
    assert not compiled.executable.uses_graph and compiled.executable.notes[-1].endswith(f"CUDA graph: {reason}.")
