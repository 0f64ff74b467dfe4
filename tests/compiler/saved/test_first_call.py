"""A machine that has not seen a file checks it on made-up arguments, and again on the first real ones."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nbtune
from compiler.runtime import launch
from compiler.saved import container
from compiler.saved.contents import Contents
from compiler.saved.trial_inputs import trial_inputs
from tests.compiler.saved.support import compiled
from tests.models.support import executor_for

IDS = torch.tensor([2, 0, 1, 3])
PICKY = {
    "shifted ids": lambda x, i: F.embedding(i + 4, x),
    "ids and a weight": lambda x, i, shift=IDS * 0 - 7: x[:4][i + shift.to(i.device) + 7],
    "one hot": lambda x, i: F.one_hot(i // 2, 2) * x[:4, :2],
    "targets": lambda x, i: F.cross_entropy(x[:4, :2], i % 2) + F.nll_loss(x[:4, :4], i),
    "probabilities": lambda x, i: F.binary_cross_entropy(x, x.flip(0)),
    "distinct places": lambda x, i: x.index_copy(0, i, x[:4] * 2),
    "sums": lambda x, i: x[:4].index_add(0, i, x[4:]),
    "divisors": lambda x, i: 100 // (i - 4) + 100 % (i + 1),
    "indices from floats": lambda x, i: x.flatten()[(x * 63).long()],
    "logarithms": lambda x, i: (x * 2).log() @ x,
}


def trial_for(path, device="cpu"):
    description, stored, _ = container.read(path)
    contents, device = Contents.from_json(description), torch.empty(0, device=device).device
    return trial_inputs(contents.graph, contents.tensors(stored, device), device, for_check=True)


@pytest.mark.parametrize("name", PICKY)
def test_made_up_arguments_suit_ops_that_check_their_values(name, device, reloaded):
    function, args = PICKY[name], (torch.rand(8, 8, device=device), IDS.to(device))
    loaded = reloaded(function, *args, executor=executor_for(device))
    assert loaded.report.triton_kernels + loaded.report.library_calls > 0
    assert_close(loaded(*args), function(*args))


def test_made_up_arguments_vary_and_give_no_nan(path):
    table = nn.Embedding(1000, 4)
    example = torch.zeros(64, dtype=torch.int32), torch.ones(64, 4)
    compiled(lambda ids, x: table(ids.view(8, 8)).view(64, 4) * (x * 2).log(), *example).save(path)
    _, ids, x = trial_for(path)
    assert len(ids.unique()) > 50 and 0 <= ids.min() < 500 < ids.max() < 1000
    assert len(x.unique()) > 200 and x.min() > 0


@pytest.mark.parametrize("is_cold", [False, True])
def test_a_graph_that_refuses_made_up_arguments_is_built_at_its_first_good_call(device, is_cold, path, cold):
    def function(x):
        factor, failure = torch.linalg.cholesky_ex(x)
        torch._assert_async(failure == 0, "not definite")
        return factor * 2

    x, executor = torch.eye(16, device=device) + 0.5, executor_for(device)
    compiled(function, x, executor=executor).save(path)
    if is_cold:
        cold()
    loaded = nbtune.load(path, strict=True, executor=executor)
    assert loaded.report.triton_kernels == 0 and "at the first call" in repr(loaded.report)
    if device == "cpu":  # On a GPU a failed assertion ends the process.
        with pytest.raises(RuntimeError, match="assertion"):
            loaded(-x)
    assert_close(loaded(x * 3), function(x * 3))
    assert loaded.report.triton_kernels > 0


def test_a_file_is_proven_only_by_a_real_call(reloaded, path):
    table = nn.Embedding(8, 4)
    loaded = reloaded(table, IDS)
    with pytest.raises(IndexError):
        loaded(IDS + 8)
    assert nbtune.load(path).report.checked
    assert_close(loaded(IDS), table(IDS))
    assert not nbtune.load(path).report.checked


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total.add_(x)
        return x.mul_(2) + self.total


def test_a_kernel_that_is_wrong_only_on_real_values_never_answers(path, cold, monkeypatch):
    def wrong_on_large(self, inputs, outputs, scratch, call=launch.Generated.__call__):
        call(self, inputs, outputs, scratch)
        outputs[0].mul_(1 + any(each.max() > 50 for each in inputs))

    compiled(Counts().eval(), torch.ones(4), executor="interpreter").save(path)
    cold()
    monkeypatch.setattr(launch.Generated, "__call__", wrong_on_large)
    strict, loaded = (nbtune.load(path, strict=each, executor="interpreter") for each in (True, False))
    x = torch.full([4], 100.0)
    for _ in range(2):
        with pytest.raises(nbtune.NbtuneError, match="The loaded model is wrong"):
            strict(x)
    assert (loaded.report.fallbacks, x[0]) == ([], 100)
    assert (loaded(x)[0], x[0].item(), loaded(x)[0]) == (300, 200, 700)
    assert ([each.kind for each in loaded.report.fallbacks], loaded.report.triton_kernels) == (["failed"], 0)
    assert nbtune.load(path, executor="interpreter").report.checked


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_the_checked_call_acts_once(device, mode, reloaded):
    loaded = reloaded(Counts().to(device).eval(), torch.ones(4, device=device), executor=executor_for(device))
    with mode():
        x = torch.ones(8, device=device)[::2]
        assert (loaded(x)[0], x[0]) == (3, 2)
    assert loaded(torch.ones(4, device=device))[0] == 4


def test_first_calls_from_several_threads_act_once_each(reloaded):
    loaded = reloaded(Counts().eval(), torch.ones(4))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(int(each[0]) for each in pool.map(loaded, torch.ones(4, 4).unbind())) == [3, 4, 5, 6]


@pytest.mark.gpu
def test_a_first_call_within_a_capture_is_refused_and_a_later_one_is_not(reloaded):
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    loaded = reloaded(lambda x: x + 1, x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(nbtune.NbtuneError, match="Call it once first"):
        loaded(x * 1)
    loaded(x)
    with torch.cuda.graph(graph):
        y = loaded(x)
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [5] * 4
