"""Where a trace could differ from the Python, the answer is the Python's."""

import copy
import functools
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from tests.contract.public.support import close, gradients, mlp, unfrozen_only


@pytest.mark.parametrize(
    "read", [lambda: os.getenv("SWITCH"), lambda: os.environ.get("SWITCH"), lambda: "SWITCH" in os.environ]
)
def test_an_environment_variable_comes_and_goes(compiled, device, monkeypatch, read):
    def model(x):
        return x.sin() if read() else x.cos()

    x = torch.randn(4, device=device)
    fast = compiled(model, x)
    for change in (lambda name: None, functools.partial(monkeypatch.setenv, value="1"), monkeypatch.delenv):
        change("SWITCH")
        close([fast(x), fast(x)], [model(x)] * 2)
    assert not fast.report.fallbacks


def test_a_cached_helper_keeps_its_old_answer_until_it_is_cleared(compiled, device):
    settings = {"scale": 2.0}

    @functools.cache
    def table(width):
        return torch.arange(width, device=device) * settings["scale"]

    def model(x):
        return (x + table(x.shape[-1])).tanh()

    x = torch.randn(4, device=device)
    fast = compiled(model, x)
    for change in (lambda: settings.update(scale=0.1), lambda: table(4).mul_(0.3), table.cache_clear):
        fast(x)
        change()
        close([fast(x), fast(x)], [model(x)] * 2)
    assert not fast.report.fallbacks


def test_numpy_numbers_do_not_break_the_graph(compiled, device):
    class Scaled(nn.Module):
        def forward(self, x):
            table = torch.from_numpy(np.arange(4, dtype=np.float32)).to(x.device)
            return x * self.scale / np.sqrt(x.shape[-1]) + table

    model, x = Scaled().eval(), torch.randn(4, device=device)
    model.scale = np.float64(2)
    fast = compiled(model, x)
    for model.scale in np.array([2.0, 3.0]):
        close(fast(x), model(x))
    assert not fast.report.fallbacks


def test_a_reloaded_function_takes_effect(compiled, device):
    class Net(nn.Module):
        def forward(self, x):
            return self.step(x) + 1

        def step(self, x):
            return x.sin()

    model, x = Net().eval(), torch.randn(4, device=device)
    fast = compiled(model, x)
    for function, new in ((Net.step, lambda self, x: x.cos()), (Net.forward, lambda self, x: self.step(x) - 1)):
        fast(x)
        function.__code__ = new.__code__  # As `%autoreload` does.
        close([fast(x), fast(x)], [model(x)] * 2)


@pytest.mark.parametrize("breaks", [False, True])
def test_an_except_clause_sees_what_came_before_the_error(compiled, breaks):
    seen = []

    def model(table, index):
        if breaks:
            torch._dynamo.graph_break()
        try:
            seen.append("before")
            return nn.functional.embedding(index, table) * 2
        except IndexError:
            seen.append("caught")
            return table[:1] * 3

    table = torch.randn(4, 4)  # On a GPU, eager's error ends the process.
    fast = compiled(model, (table, torch.tensor([1])), may_run_eagerly=True)
    close([fast(table, torch.tensor([index])) for index in (1, 9)], [table[1:2] * 2, table[:1] * 3])
    assert seen == ["before", "before", "caught"]


def test_a_function_mode_sees_each_op(compiled, device):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {}) * (2 if func is torch.sin else 1)

    x = torch.randn(4, device=device)
    fast = compiled(lambda x: torch.sin(x) + 1, x)
    fast(x)
    with Doubling():
        result = fast(x)
    close(result, x.sin() * 2 + 1)


@pytest.mark.parametrize("compiled_with", [False, True])
def test_a_branch_on_grad_mode(compiled, device, compiled_with):
    def model(x):
        return x.sin() if torch.is_grad_enabled() else x.cos() + torch.is_inference_mode_enabled()

    x = torch.randn(4, device=device)
    with torch.set_grad_enabled(compiled_with):
        fast = compiled(model, x)
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode) * 2:
        with mode():
            close([fast(x), fast(x)], [model(x)] * 2)


@unfrozen_only
def test_a_parameter_gets_another_shape(compiled, device):
    model, x = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh()).to(device).eval(), torch.randn(2, 4, device=device)
    fast = compiled(model, x)
    for rows in (4, 2, 4, 6):
        model[0].weight.data = torch.randn(rows, 4, device=device)
        close([fast(x), fast(x)], [model(x)] * 2)


@pytest.mark.parametrize(
    "between",
    [
        lambda model: model.train()(model[0].weight.new_ones(3, 6).cumsum(0)),
        lambda model: setattr(model[2].weight, "data", model[2].weight * 2),
        lambda model: model.__setitem__(1, nn.Identity()),
    ],
    ids=["new statistics", "new data", "new layer"],
)
def test_a_backward_pass_is_that_of_its_own_call(compiled, device, between):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 2), nn.Tanh()).to(device).eval()
    twin, x = copy.deepcopy(model), torch.randn(3, 6, device=device)
    fast, layer = compiled(model, x), model[0]
    with torch.enable_grad():
        twin(x).sum().backward()
        loss = fast(x).sum()
        with torch.no_grad():
            between(model)
        loss.backward()
    close(gradients(layer), gradients(twin[0]))


def test_a_no_grad_block_and_a_custom_backward_hold_in_eval_mode(compiled, device):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    layers, x = mlp(device).eval(), torch.randn(2, 6, device=device)

    def model(x):
        with torch.no_grad():
            scale = layers(x).abs().mean()
        return Reversed.apply(layers(x)) * scale

    fast = compiled(model, x)
    with torch.enable_grad():
        close(*(torch.autograd.grad(run(x).sum(), layers[0].weight) for run in (fast, model)))


def test_a_models_own_report_is_not_lost(compiled, device):
    class Net(nn.Linear):
        def describe(self):
            return self.report

    model = Net(4, 4).to(device).eval()
    model.report = "mine"
    fast = compiled(model, torch.randn(4, device=device), may_run_eagerly=True)
    assert (fast.describe(), model.report) == ("mine", "mine") and "own .report" in fast.report.notes[0]
