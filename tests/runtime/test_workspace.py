"""The plans of one model share one block of memory, whatever the order of their sizes."""

import gc

import pytest
import torch
from torch import nn

import nbtune
from compiler.module import controller_of
from compiler.runtime import workspace
from compiler.runtime.workspace import Tenant, Workspace
from tests.support import Compiled


class Rerun:
    """Stands in for a CUDA graph."""

    def __init__(self, run, device, pool):
        self._run = run

    def replay(self):
        self.outputs = self._run()


def function(x):
    return (x.softmax(0) * x.sum(1, keepdim=True)).softmax(0), x.amax(1)


def test_a_larger_plan_moves_the_others_into_its_block(monkeypatch):
    monkeypatch.setattr(workspace, "Recording", Rerun)
    shared, tenants, inputs = Workspace(), [], [torch.randn(rows, 16) for rows in (16, 64, 32)]
    for x in inputs:
        runner = Compiled(function, [x], "cpu").executable._runner
        run = lambda block, runner=runner, x=x: runner({0: x}, None, block)  # noqa: E731
        tenants.append(Tenant(run, runner.block_bytes, x.device, shared))
    assert tenants[0].block is None and tenants[1].block is tenants[2].block
    for tenant, x in zip(tenants, inputs, strict=True):
        results = tenant.replay()
        torch.testing.assert_close(results, function(x))
        assert {each.untyped_storage().data_ptr() for each in results} == {tenants[1].block.data_ptr()}
    del tenants, tenant
    assert not shared.tenants


@pytest.mark.gpu
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_eight_sizes_take_the_memory_of_the_largest(freeze):
    model = nn.Sequential(nn.Linear(64, 8192), nn.GELU(), nn.Linear(8192, 64)).eval().cuda().half()
    inputs = [torch.randn(rows, 64, device="cuda", dtype=torch.half) for rows in range(8192, 16384, 1024)]
    wanted = [model(x) for x in inputs]
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    fast = nbtune.compile(model, inputs[0], freeze=freeze, strict=True, compile_after=0)
    for _ in range(2):
        torch.testing.assert_close([fast(x) for x in inputs], wanted, atol=2e-3, rtol=2e-3)
    [shared] = controller_of(fast).settings.workspaces.values()
    assert len(shared.tenants) == len(inputs) and fast.report.triton_kernels
    gc.collect()
    torch.cuda.empty_cache()
    hidden = len(inputs[-1]) * 8192 * 2
    assert torch.cuda.memory_reserved() - before < 3 * hidden
