"""The rest of the user's program goes on using the GPU while a model compiles and runs."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from compiler.frontend import controller_of

pytestmark = pytest.mark.gpu


def layers(*extra):
    return nn.Sequential(nn.Linear(512, 512), nn.ReLU(), *extra).cuda().eval()


def rows(count=8):
    return torch.randn(count, 512, device="cuda")


def test_another_thread_draws_its_own_numbers_and_waits_for_them(freeze):
    model, x, stop = layers(), rows(), threading.Event()

    def draw(count=None):
        torch.cuda.manual_seed(1)
        numbers = []
        while len(numbers) != count and (count or not stop.wait(0.0002)):
            numbers.append(torch.rand((), device="cuda").item())
        return numbers

    with ThreadPoolExecutor(1) as pool:
        drawn = pool.submit(draw)
        try:
            fast = nbtune.compile(model, x, freeze=freeze, strict=True)
        finally:
            stop.set()
    assert drawn.result() == draw(len(drawn.result())) and controller_of(fast).programs[0].executable.uses_graph


@pytest.mark.parametrize("through", ["compiled", "original"])
@torch.no_grad()
def test_moving_a_model_off_the_gpu_frees_its_memory(freeze, through):
    x = rows()
    nbtune.compile(layers(), x)  # The libraries' own workspaces stay.
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = layers(*(nn.Linear(512, 512) for _ in range(8)))
    fast = nbtune.compile(model, x, freeze=freeze, strict=True)
    wanted = fast(x).cpu()
    (fast if through == "compiled" else model).cpu()
    assert torch.cuda.memory_allocated() - before < model[0].weight.nbytes
    assert_close(fast.cuda()(x).cpu(), wanted)


@pytest.mark.parametrize("flag", ["deterministic", "benchmark"])
@torch.no_grad()
def test_cudnns_flags_get_a_plan_of_their_own(monkeypatch, flag):
    model, x = nn.Conv2d(8, 8, 3).cuda().eval(), torch.randn(2, 8, 16, 16, device="cuda")
    fast = nbtune.compile(model, x, strict=True, compile_after=0)
    monkeypatch.setattr(torch.backends.cudnn, flag, True)
    assert_close(fast(x), model(x), atol=2e-3, rtol=2e-3)
    assert len(fast.report.plans) == 2


@pytest.mark.parametrize("op", [torch.linalg.eigvalsh, torch.linalg.svdvals, torch.linalg.pinv])
@torch.no_grad()
def test_an_op_that_waits_for_the_gpu_costs_only_the_cuda_graph(op):
    def model(x):
        return op(x @ x.T + torch.eye(8, device="cuda")).tanh()

    fast, x = nbtune.compile(model, rows() / 20, strict=True), rows() / 20
    assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert fast.report.triton_kernels and torch.rand(2, device="cuda").max() < 1


@torch.no_grad()
def test_a_compiled_call_within_the_users_own_graph(freeze):
    model, x, graph = layers(), rows(), torch.cuda.CUDAGraph()
    fast = nbtune.compile(model, x, freeze=freeze, strict=True)
    with torch.cuda.graph(graph):
        result = fast(x)
    for _ in range(2):
        x.copy_(rows())
        graph.replay()
        assert_close(result, model(x), atol=1e-5, rtol=1e-4)
        fast.refresh()
        assert_close(fast(x), model(x), atol=1e-5, rtol=1e-4)
