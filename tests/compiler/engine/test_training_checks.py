"""Compiling for training: what it checks, what it leaves alone, and what it reports."""

import copy

import pytest
import torch
from torch.testing import assert_close

import nbtune
from compiler.engine.training_program import TrainingProgram
from compiler.support.errors import KernelError
from compiler.verify.accuracy import judge_gradients
from compiler.verify.baseline import Baseline, Trial
from tests.compiler.engine.support import assert_same, backward_of, executable_of, gradients, network


@pytest.mark.parametrize("options", [{}, {"budget": None, "trials": 2}], ids=["compile", "autotune"])
def test_compiling_leaves_no_trace_and_reports_both_passes(device, tmp_path, options):
    model, x, fired = network(device), torch.randn(5, 6, device=device, requires_grad=True), []
    model(x.detach()).sum().backward()
    model[0].weight.register_hook(fired.append)
    model[0].weight.register_post_accumulate_grad_hook(fired.append)

    def state():
        return model.state_dict(), gradients(model), x.grad, (torch.cuda if x.is_cuda else torch).get_rng_state()

    before = copy.deepcopy(state())
    if options:
        report = nbtune.autotune(model, x, strict=True, config=tmp_path / "tuned.json", **options).report
    else:
        fast = nbtune.compile(model, x, strict=True)
        report, plan = fast.report, executable_of(fast).plan
        assert (
            sum(kernel.count for kernel in report.kernels) == len(plan.call_steps)
            and plan.steps[-1].phase == "backward"
        )
    assert_close(state(), before, rtol=0, atol=0)
    assert not fired and not report.fallbacks and report.eager_ms and 0 < report.error < 1e-5
    assert any("a forward and a backward pass" in note for note in report.notes)


def test_a_wrong_gradient_is_found_before_use(monkeypatch):
    backward = TrainingProgram.backward

    def skewed(*args):
        return ({place: each * (1 if place else 1.001) for place, each in found.items()} for found in backward(*args))

    monkeypatch.setattr(TrainingProgram, "backward", skewed)
    model, x = network(), torch.randn(5, 6)
    with pytest.raises(KernelError, match="in a gradient"):
        nbtune.compile(model, x, strict=True)
    twin, fast = copy.deepcopy(model), nbtune.compile(model, x)
    assert fast.report.mode == "eager" and "in a gradient" in fast.report.fallbacks[0].reason
    assert_same(backward_of(x), fast, twin)


def test_rounding_does_not_fail_a_gradient_but_a_fault_in_a_small_one_does():
    exact = [torch.randn(100, dtype=torch.float64), torch.randn(100, dtype=torch.float64) * 1e-3, torch.zeros(100)]
    eager = [exact[0].float(), exact[1].float(), torch.randn(100) * 1e-8]

    def is_right(*ours, sensitivity=0.0):
        return judge_gradients(ours, eager, exact, torch.float32, lambda place: sensitivity).right

    assert is_right(eager[0] * (1 + 1e-6), eager[1], eager[2] * 3)
    assert not is_right(eager[0], eager[1] * 1.0001, eager[2])
    assert is_right(eager[0] * 1.003, eager[1], eager[2], sensitivity=0.03)
    assert not is_right(eager[0] * 1.02, eager[1], eager[2], sensitivity=10.0)
    assert not is_right(eager[0], eager[1], eager[2] * torch.nan, sensitivity=10.0)


@pytest.mark.parametrize(("nearest", "is_right"), [(1e-7, True), (1e-2, False)])
def test_a_gradient_may_differ_by_a_kink_only_where_rounding_could_tip_one(nearest, is_right):
    x, bias = torch.full([20000], 2.0), torch.ones(20000)
    x[0] = 1 + nearest

    def graph(x, bias, tipping=0.0):
        return [(x - bias) * (x - bias > tipping)]

    baseline = Baseline(graph, Trial([x, bias], (), [1]), [torch.float32])
    baseline.compute_reference()
    ours = baseline.run(lambda tensors: graph(*tensors))
    ours[1] = baseline.run(lambda tensors: graph(*tensors, tipping=0.5))[1]
    assert baseline.judge(ours).right == is_right


@pytest.mark.gpu
def test_tf32_is_turned_off_where_it_rounds_and_the_library_does_not(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    layers = torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 64, 3), torch.nn.AdaptiveAvgPool2d(1)
    model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(16, 3, 64, 64, device="cuda")
    report = nbtune.compile(model, x, strict=True).report
    assert report.mode == "gpu" and report.triton_kernels and not report.fallbacks


def test_a_mean_that_is_only_rounding_does_not_set_the_reported_error():
    def graph(x):
        return x.sin(), (x - x.mean(0)).mean(0).detach()

    baseline = Baseline(graph, Trial([torch.randn(15, 64)], (), (0,)), {torch.float32})
    baseline.compute_reference()
    verdict = baseline.judge(baseline.run(lambda tensors: graph(*tensors)))
    assert verdict.right and 0 < verdict.error < 1e-6
