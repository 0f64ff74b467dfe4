"""The plans of one model share one block of memory, whatever the order of their sizes."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import nbtune
from compiler.frontend import controller_of
from compiler.runtime.cuda_graph import CudaGraph, Workspace
from tests.support import Compiled


def capture_as_rerun(graph, block):
    """Stands in for the capture of a CUDA graph."""
    weak = weakref.proxy(graph)
    graph._graph = SimpleNamespace(replay=lambda: setattr(weak, "outputs", weak._run(block, None)))


def function(x):
    return (x.softmax(0) * x.sum(1, keepdim=True)).softmax(0), x.amax(1)


def test_a_larger_plan_moves_the_others_into_its_block(monkeypatch):
    monkeypatch.setattr(CudaGraph, "_capture", capture_as_rerun)
    shared, graphs, inputs = Workspace(), [], [torch.randn(rows, 16) for rows in (16, 64, 32)]
    for x in inputs:
        runner = Compiled(function, [x], "cpu").executable.runners[0]
        run = lambda block, side, runner=runner, x=x: runner({0: x}, None, block)  # noqa: E731
        graphs.append(CudaGraph(run, x.device, shared, runner.block_bytes))
    assert graphs[0].block is None and graphs[1].block is graphs[2].block
    for graph, x in zip(graphs, inputs, strict=True):
        results = graph.replay()
        torch.testing.assert_close(results, function(x))
        assert {each.untyped_storage().data_ptr() for each in results} == {graphs[1].block.data_ptr()}
    del graphs, graph
    assert not shared.graphs


@pytest.mark.gpu
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_eight_sizes_take_the_memory_of_the_largest(freeze):
    model = nn.Sequential(nn.Linear(64, 8192), nn.GELU(), nn.Linear(8192, 64)).eval().cuda().half()
    shapes = [(8192 + 1024 * step, *[1] * step, 64) for step in range(8)]  # Of other ranks, so none is padded.
    inputs = [torch.randn(shape, device="cuda", dtype=torch.half) for shape in shapes]
    wanted = [model(x) for x in inputs]
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    fast = nbtune.compile(model, inputs[0], freeze=freeze, strict=True, compile_after=0)
    for _ in range(2):
        torch.testing.assert_close([fast(x) for x in inputs], wanted, atol=2e-3, rtol=2e-3)
    [shared] = controller_of(fast).settings.workspaces.values()
    assert len(shared.graphs) == len(inputs) and fast.report.triton_kernels
    gc.collect()
    torch.cuda.empty_cache()
    hidden = len(inputs[-1]) * 8192 * 2
    assert torch.cuda.memory_reserved() - before < 3 * hidden
