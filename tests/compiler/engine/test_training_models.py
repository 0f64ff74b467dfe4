"""What models do in their forward pass."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compiler.frontend import controller_of
from tests.compiler.engine.support import Formula, assert_same, backward_of, network


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def with_a_teacher(self, x):
    with torch.no_grad():
        target = self.b(x)
        self.average.lerp_(target.mean(0), 0.1)
    return self.a(x) * self.average - target


def with_breaks(self, x):
    y = self.a(x)
    if y.sum() > -1e9:
        y.relu_()
    with torch.no_grad():
        scale = y.abs().max()
        scale = scale * 2 if scale > 0 else scale
    return self.b(y / scale)


FORMULAS = {
    "tied": lambda self, x: self.a(self.a(x).sin()) @ self.a.weight,
    "rounded": lambda self, x: self.a(x).round() + self.b(x),
    "custom function": lambda self, x: self.b(Reversed.apply(self.a(x))),
    "checkpointed": lambda self, x: self.b(checkpoint(lambda x: self.drop(self.a(x).sin()), x, use_reentrant=False)),
    "spectral norm": lambda self, x: self.spectral(x),
    "teacher": with_a_teacher,
    "breaks": with_breaks,
}


def formula(function):
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    layers = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "drop": nn.Dropout(), "spectral": spectral}
    return Formula(function, **layers, average=nn.Buffer(torch.ones(4)))


@pytest.mark.parametrize("name", FORMULAS)
def test_gradients_are_eagers(pair, passes, name):
    fast, twin = pair(formula(FORMULAS[name]), torch.randn(3, 4, requires_grad=True))
    for x in torch.randn(2, 3, 4):

        def use(model, x=x):
            x = x.clone().requires_grad_()
            return backward_of(x)(model), x.grad

        assert_same(use, fast, twin)
    assert passes.count("backward") >= 2
    assert all(fallback.kind == "graph_break" for fallback in controller_of(fast).fallbacks)


def test_an_unused_result_gives_neither_gradients_nor_nan(pair, passes, device):
    def heads(self, x):
        y = self.a(x)
        return y.sin(), (self.b(y) * 0).sqrt(), y.argmax(), y.detach()

    x = torch.randn(3, 4, device=device)
    fast, twin = pair(formula(heads).to(device), x)
    assert [result.requires_grad for result in fast(x)] == [True, True, False, False]
    for used in (0, 1, 0):
        assert_same(lambda model: model.zero_grad() or model(x)[used].sum().backward(), fast, twin, equal_nan=True)  # noqa: B023
    assert fast.b.weight.grad is None and fast.a.weight.grad.isfinite().all() and passes.count("backward") == 3


def test_results_that_are_views_stay_views(pair, passes):
    def views(self, x):
        y, z = self.a(x), self.b(x)
        return y, y[1:], z.t(), z[0], self.a.weight[1]

    def use(model):
        results = model(x)
        results[1].mul_(3)
        results[3].add_(1)
        sum(result.square().sum() for result in results).backward()
        return results

    x = torch.randn(3, 4)
    assert_same(use, *pair(formula(views), x))
    assert passes == ["forward", "backward"]


def test_a_gradient_has_its_parameters_layout(pair, device):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)).to(device)
    x = torch.randn(2, 8, 6, 6, device=device)
    fast, _ = pair(model, x)
    found = torch.autograd.grad(fast(x).sum(), list(model.parameters()))
    assert [gradient.stride() for gradient in found] == [parameter.stride() for parameter in model.parameters()]


def test_autograd_keeps_the_gradients_that_it_is_handed(pair):
    """A copy of each would cost as many launches as the CUDA graph saves."""
    fast, _ = pair(network(), x := torch.randn(5, 6))
    handed = {}
    for name, parameter in fast.named_parameters():
        parameter.register_hook(lambda gradient, name=name: handed.update({name: gradient.data_ptr()}))
    fast(x).sum().backward()
    assert handed == {name: parameter.grad.data_ptr() for name, parameter in fast.named_parameters()}


def test_a_function_that_calls_a_model_in_train_mode(pair, passes):
    model, x = network(), torch.randn(5, 6)
    fast, _ = pair(lambda x: model(x).square().sum(), x)
    fast(x).backward()
    assert passes == ["forward", "backward"] and model[1].num_batches_tracked == 1 and model[0].weight.grad.any()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_keeps_its_own_rules(pair):
    x = torch.randn(3, 4)
    fast, twin = pair(formula(lambda self, x: self.b(checkpoint(self.a, x, use_reentrant=True))), x)
    assert_same(backward_of(x), fast, twin)
    assert fast.a.weight.grad is None and "use_reentrant=False" in controller_of(fast).fallbacks[0].reason
