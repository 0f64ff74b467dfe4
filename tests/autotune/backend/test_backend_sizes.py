"""Graphs that Dynamo hands over with symbolic sizes, integers and floats."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from autotune.backend import specializing
from compiler.engine.background import background
from compiler.support.errors import UnsupportedGraphError
from nbtune.backend import FallbackWarning, reports
from tests.autotune.backend.support import compiled, gradients, make_net


@pytest.fixture
def traces(monkeypatch):
    """Each trace to ATen ops with symbols."""
    made, trace = [], specializing.SizedGraph
    monkeypatch.setattr(specializing, "SizedGraph", lambda *args: made.append(trace(*args)) or made[-1])
    return made


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        return self.linear(self.norm(x)).softmax(1).flip(1)[:, -1] + x.mean(1), x.size(1) + 1


def same(fast, model, *args):
    torch.testing.assert_close(fast(*args), model(*args), equal_nan=True)


@pytest.mark.parametrize("way", ["dynamic", "marked", "automatic"])
@torch.no_grad()
def test_one_trace_serves_every_size(way, device, traces):
    net = Pooled().eval().to(device)
    fast = compiled(net, way == "dynamic" or None, compile_after=0)
    for shape in [(2, 5), (3, 7), (4, 7), (3, 6), (7, 30)]:
        x = torch.randn(*shape, 16, device=device)
        if way == "marked":
            torch._dynamo.mark_dynamic(x, [0, 1])
        same(fast, net, x)
    background.wait()
    report = reports()[-1]
    assert len(traces) == 1 and len(reports()) == 1 + (way == "automatic") and not report.fallbacks
    assert report.calls == {"compiled": 5 - (way == "automatic"), "eager": 0}
    assert 1 < len(report.plans) < 5 and report.plans[-1].inputs.startswith("up to") and "up to" in str(report)


@torch.no_grad()
def test_a_new_size_runs_eagerly_while_its_bucket_is_built(device):
    net = make_net().to(device)
    fast = compiled(net, True, compile_after=1)
    for rows in (4, 20, 22):
        same(fast, net, torch.randn(rows, 32, device=device))
    (report,) = reports()
    assert report.calls == {"compiled": 1, "eager": 2}
    background.wait()
    same(fast, net, torch.randn(21, 32, device=device))
    assert report.calls == {"compiled": 2, "eager": 2} and "in the background" in report.events[-1].reason
    assert [plan.inputs.startswith("up to") for plan in report.plans] == [False, True]


@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_floats_and_integers_are_inputs(dynamic, device):
    def scaled(x, scale, base):
        return 1 / (x * scale) + (base**2 if base else 0) * x.sign().neg().relu()

    fast, x = compiled(scaled, dynamic, compile_after=0), torch.rand(4, 8, device=device) - 0.5
    for scale, base in [(0.25, 5), (0.5, 3), (1.5, 7), (-2.5, 2), (3.5, 4)]:
        same(fast, scaled, x, scale, base)
    assert len(reports()[-1].plans) <= 2 and len(reports()) <= 2
    for scale, base in [(1.5, -2), (0.0, 3), (-0.0, 3), (float("inf"), 3), (float("nan"), 3)]:
        same(fast, scaled, x, scale, base)
    assert all(report.calls["eager"] == 0 and not report.fallbacks for report in reports())


@torch.no_grad()
def test_a_float_that_an_op_fixes_may_still_change():
    norm = nn.LayerNorm(8).eval()
    fast = compiled(norm, True, compile_after=0)
    for rows, norm.eps in [(4, 1e-5), (6, 1e-5), (6, 0.5), (5, 2.0)]:
        same(fast, norm, torch.randn(rows, 8))
    assert all(report.calls["eager"] == 0 and not report.notes for report in reports())


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_each_set_of_weights_has_its_buckets(freeze, device, traces):
    nets = [make_net().to(device), make_net().to(device)]
    fasts = [compiled(net, True, freeze=freeze, compile_after=0) for net in nets]
    changes = {
        4: lambda net: None,
        7: lambda net: net[1].running_var.add_(1),
        6: lambda net: setattr(net[0], "weight", nn.Parameter(torch.randn_like(net[0].weight))),
    }
    for rows, change in changes.items():
        for net, fast in zip(nets, fasts, strict=True):
            change(net)
            same(fast, net, torch.randn(rows, 32, device=device))
            same(fast, net, torch.randn(4, 32, device=device))
    assert len(traces) == 1 and len(reports()) == 2 and reports()[0].calls == {"compiled": 12, "eager": 0}


def test_training_in_buckets(device, traces):
    net = make_net().train().to(device)
    twin, fast = copy.deepcopy(net), compiled(net, True, compile_after=0)
    for rows in (5, 7, 6):
        x = torch.randn(rows, 32, device=device, requires_grad=True)
        torch.testing.assert_close(gradients(fast, x), gradients(twin, x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
    (report,) = reports()
    assert len(traces) == 1 and report.calls["eager"] == 0 and "compiled for training" in report.notes[-1]


def test_an_eval_model_has_gradients_and_its_plans_go_with_it(traces):
    net = make_net()
    fast = compiled(net, True, compile_after=0)
    for rows in (5, 7):
        x = torch.randn(rows, 32, requires_grad=True)
        torch.testing.assert_close(gradients(fast, x), gradients(net, x))
    (report,) = reports()
    assert report.calls == {"compiled": 2, "eager": 0} and len(report.plans) == 2
    found = weakref.ref(report._found())
    del net, fast
    gc.collect()
    gc.collect()
    assert found() is None and len(report.plans) == 2


def test_a_written_input_a_fixed_address_and_the_models_own_error():
    total = torch.zeros(3)
    torch._dynamo.mark_static_address(total)

    def step(x, index):
        total.add_(x.mul_(2)[index].sum(0))

    fast = compiled(step, True, compile_after=0)
    with pytest.raises(IndexError):
        fast(torch.ones(4, 3), torch.tensor([9, 0]))
    for rows in (4, 7, 6):
        fast(x := torch.ones(rows, 3), torch.tensor([rows - 1, 0]))
        assert x.eq(2).all()
    assert total.tolist() == [12] * 3 and reports()[-1].calls["compiled"] == 3


@torch.no_grad()
def test_a_search_is_for_the_first_shape_and_others_get_buckets(tmp_path):
    net = make_net()
    fast = compiled(net, True, budget=1, config=tmp_path / "net.json")
    for rows in (4, 7, 4):
        same(fast, net, torch.randn(rows, 32))
    assert reports()[0].config_match == "exact" and reports()[1].calls == {"compiled": 3, "eager": 0}


@torch.no_grad()
def test_without_symbols_each_shape_has_a_plan_and_the_least_recently_used_gives_way(monkeypatch):
    def refuse(*args):
        raise UnsupportedGraphError("it is refused")

    monkeypatch.setattr(specializing, "SizedGraph", refuse)
    fast = compiled(lambda x: x.sin(), True, compile_after=1, max_plans=2)

    def compiles(rows):
        before = [report for report in reports() if report.mode == "cpu"]
        same(fast, torch.sin, torch.randn(rows))
        return [report for report in reports() if report.mode == "cpu"] != before

    assert [compiles(rows) for rows in (2, 3, 3, 4, 3, 2)] == [True, False, True, False, False, False]
    assert "left open it is refused" in reports()[0].notes[0]
    with pytest.warns(FallbackWarning, match="max_plans"):
        assert not compiles(4)
    assert compiles(4)
    eager = reports()[0].calls["eager"]
    assert not compiles(2) and not compiles(4) and reports()[0].calls["eager"] == eager
    assert not compiles(3) and reports()[0].calls["eager"] == eager + 1
