import copy
import gc
import json
import sys
import weakref

import pytest
import torch
from torch import nn

import nbtune
from autotune.report import progress


def plain(graph, inputs):
    return lambda *tensors: graph(*tensors)


def raising(error):
    def broken(graph, inputs):
        raise error

    return broken


def test_each_backend_gets_its_figures(net, x):
    result = nbtune.compare(net, x, backends=["aot_eager", "nbtune"])
    assert [(row.backend, row.status) for row in result] == [("eager", "ok"), ("aot_eager", "ok"), ("nbtune", "ok")]
    for row in result:
        assert row.first_call_s > 0 and row.steady_range_ms[0] <= row.steady_ms <= row.steady_range_ms[1]
        assert row.speedup == result["eager"].steady_ms / row.steady_ms
        assert 0 < row.error < 1e-6
    assert result["eager"].peak_bytes == 2 * 16 * 64 * 4  # The first layer's result, and the ReLU's.
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False)) == result.to_dict()
    assert "Peak memory" in repr(result).splitlines()[1]
    pytest.importorskip("pandas")
    assert result.to_dataframe().loc["nbtune", "steady_ms"] == result["nbtune"].steady_ms


def test_inductor_runs_in_the_mode_that_is_named(x):
    weight = torch.randn(32, 8)  # A bare GEMM needs no C++ compiler.
    result = nbtune.compare(lambda x: x @ weight, x, backends=["inductor:reduce-overhead"])
    assert result["inductor:reduce-overhead"].status == "ok", result


@pytest.mark.parametrize(
    ("backend", "status", "words"),
    [
        ("inducter", "missing", "choose from: inductor"),
        (raising(RuntimeError("no such kernel\nand much more")), "failed", "RuntimeError: no such kernel"),
        (raising(AssertionError()), "failed", "AssertionError"),
        (raising(torch.OutOfMemoryError("")), "out_of_memory", "smaller batch"),
        (lambda graph, inputs: lambda *tensors: 1 / 0, "failed", "ZeroDivisionError"),
    ],
)
def test_a_backend_that_does_not_run_gets_a_reason_and_the_rest_go_on(backend, status, words, net, x):
    with torch._dynamo.config.patch(suppress_errors=True):
        _, bad, good = nbtune.compare(net, x, backends=[backend, plain])
    assert (bad.status, bad.steady_ms, good.status) == (status, None, "ok")
    assert words in bad.reason and "\n" not in bad.reason


def test_tensorrt_says_what_to_install(net, x, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_tensorrt", None)
    row = nbtune.compare(net, x, backends="tensorrt")["tensorrt"]
    assert row.status == "missing" and "pip install torch-tensorrt" in row.reason


@pytest.mark.parametrize("offset", [0.01, float("nan")])
def test_a_wrong_answer_is_marked_and_never_wins(offset, net, x):
    def careless(graph, inputs):
        return lambda *tensors: [output + offset for output in graph(*tensors)]

    result = nbtune.compare(net, x, backends=[careless])
    assert (result["careless"].status, result["careless"].speedup) == ("wrong", None)
    assert result.fastest is result["eager"] and "wrong answer" in repr(result)
    json.dumps(result.to_dict(), allow_nan=False)


def test_other_random_numbers_are_no_wrong_answer(x):
    def redrawing(graph, inputs):
        return lambda *tensors: graph(*tensors) and graph(*tensors)

    row = nbtune.compare(nn.Dropout(), x, backends=[redrawing])["redrawing"]
    assert (row.status, row.error) == ("ok", None) and "random" in row.notes[0]


def test_eagers_time_is_not_passed_off_as_a_backends(net, x):
    hidden = torch.compiler.disable(lambda x: net(x))
    row = nbtune.compare(hidden, x, backends=[plain])["plain"]
    assert (row.status, row.steady_ms) == ("fell_back", None)
    _, row = nbtune.compare(net, x, backends=[lambda graph, inputs: graph.forward])
    assert "uncompiled" in row.notes[0]


def test_an_interrupt_keeps_the_rows_so_far_and_each_row_is_announced(net, x):
    titles = []
    with progress.listening(lambda event: titles.append(event.title)):
        result = nbtune.compare(net, x, backends=[plain, raising(KeyboardInterrupt()), "nbtune"])
    assert [row.status for row in result] == ["ok", "ok", "interrupted", "interrupted"]
    assert "Measuring plain (2 of 4)" in titles


def test_a_stop_leaves_no_killed_build_in_inductors_memory(net, x):
    from torch._inductor.codecache import CppPythonBindingsCodeCache as Builds  # noqa: TID251

    def stopped(graph, inputs):
        Builds.cache["killed"] = lambda: 1 / 0
        raise KeyboardInterrupt

    assert nbtune.compare(net, x, [stopped])["stopped"].status == "interrupted" and "killed" not in Builds.cache


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.seen = nn.BatchNorm1d(32), []

    def forward(self, x, *, scale):
        self.seen.append(1)
        return {"y": nn.functional.dropout(self.norm(x.mul_(scale)))}


def test_the_model_the_inputs_and_the_random_state_stay_as_they_were(x):
    model = Stateful()
    state, before, random = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    limit = torch._dynamo.config.recompile_limit
    result = nbtune.compare(model, x, backends=[plain], kwargs={"scale": -1.0})
    assert result["plain"].status == "ok" and "train mode" in result.notes[0]
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), random) and model.seen == []
    assert model.training and torch.is_grad_enabled() and torch._dynamo.config.recompile_limit == limit


def test_the_users_own_compiled_model_is_left_alone():
    def broken_in_two(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    graphs = []
    theirs = torch.compile(broken_in_two, backend=lambda graph, inputs: graphs.append(inputs) or graph)
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=2):
        theirs(torch.ones(3))
        for _ in range(2):
            _, *rows = nbtune.compare(theirs, torch.ones(5), backends=[plain, plain])
            assert [row.notes for row in rows] == [("Graph breaks split the model into 2 graphs.",)] * 2
        theirs(torch.ones(3))
        assert len(graphs) == 2
        theirs(torch.ones(3, dtype=torch.float64))
    assert [len(inputs) for inputs in graphs] == [1] * 4  # Compiled, and with no size made dynamic.


def test_a_row_lets_go_of_its_memory_before_the_next(net, x):
    held = []

    def hoarding(graph, inputs):
        assert all(reference() is None for reference in held)
        workspace = torch.zeros(8)
        held.append(weakref.ref(workspace))
        return lambda *tensors: [output + workspace for output in graph(*tensors)]

    result = nbtune.compare(net, x, backends=[hoarding, hoarding])
    gc.collect()
    assert [row.status for row in result] == ["ok"] * 3 and held[1]() is None


class OnAMac(torch.Tensor):
    device = torch.device("mps")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"inputs": None}, "no inputs"),
        ({"inputs": torch.ones(3, 3)}, "rejects these inputs"),
        ({"inputs": torch.ones(3, 32).as_subclass(OnAMac)}, "not on mps"),
        ({"backends": [3]}, "backends holds 3"),
        ({"budget": "soon"}, "soon"),
        ({"config": "absent.json"}, "absent.json"),
    ],
)
def test_bad_arguments_get_a_short_error(arguments, words, net, x):
    with pytest.raises(nbtune.NbtuneError, match=words):
        nbtune.compare(net, **{"inputs": x, **arguments})


@pytest.mark.gpu
def test_peak_memory_counts_a_cuda_graphs_pool():
    x, weight = torch.randn(8192, 64, device="cuda"), torch.randn(64, 8192, device="cuda")
    result = nbtune.compare(lambda x: (x @ weight) @ weight.T, x, backends=["reduce-overhead", "nbtune"])
    for row in result:
        assert row.steady_ms and 128 << 20 < row.peak_bytes < 512 << 20, result  # The first GEMM's output is 256 MB.
