"""The model or its surroundings change after it is compiled."""

import copy
import functools
import os

import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests.contract.public.support import (
    close,
    mlp,
    unfrozen_only,
)


def _activation(x):
    return x.relu()


@unfrozen_only
def test_helper_function_is_rebound(compiled, device, monkeypatch):
    """A global function that the model calls is replaced, as a notebook's cell does when it is run again."""

    def model(x):
        return _activation(x) * 2

    x, original = torch.randn(6, device=device), _activation
    fast = compiled(model, (x,))
    for activation in (original, lambda x: x.tanh(), original):
        monkeypatch.setitem(globals(), "_activation", activation)
        close(fast(x), model(x))


@unfrozen_only
def test_forward_is_patched_on_the_class(compiled, device):
    """A patch of a class's forward takes effect, for a layer and for the compiled module's own class."""

    class Layer(nn.Module):
        def forward(self, x):
            return x.sin()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = Layer()

        def forward(self, x):
            return self.layer(x) + 1

    model, x = Net().eval(), torch.randn(6, device=device)
    fast = compiled(model, (x,))
    Layer.forward = lambda self, x: x.cos()
    close(fast(x), model(x))
    Net.forward = lambda self, x: self.layer(x) - 5
    close(fast(x), model(x))


def test_buffer_written_by_one_call_and_read_by_another(compiled, device):
    """A prompt's call fills the model's memory and the decoding calls only read it, for several prompts."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.key = nn.Linear(8, 8)
            self.register_buffer("memory", torch.zeros(4, 8))

        def forward(self, x, prompt=None):
            if prompt is not None:
                self.memory.copy_(prompt)
            return (x @ self.key(self.memory).t()).softmax(-1)

    model = Net().to(device).eval()
    twin, x = copy.deepcopy(model), torch.randn(1, 8, device=device)
    fast = compiled(model, (x, torch.randn(4, 8, device=device)))
    for _ in range(3):
        prompt = torch.randn(4, 8, device=device)
        close(fast(x, prompt), twin(x, prompt))
        for _ in range(4):
            close(fast(x), twin(x))


@unfrozen_only
def test_functional_call_with_other_weights(compiled, device):
    """torch.func.functional_call on the compiled module uses the given weights, and only for that call."""
    model, x = mlp(device).eval(), torch.randn(4, 6, device=device)
    twin, fast = copy.deepcopy(model), compiled(model, (x,))
    for _ in range(3):
        weights = {name: torch.randn_like(value) for name, value in model.named_parameters()}
        close(torch.func.functional_call(fast, weights, x), torch.func.functional_call(twin, weights, x))
        close(fast(x), twin(x))


@unfrozen_only
def test_functional_call_then_backward(compiled, device):
    """The gradient of an input is that of the weights which functional_call put in for the forward pass."""
    model, x = mlp(device).eval(), torch.randn(4, 6, device=device)
    twin, fast = copy.deepcopy(model), compiled(model, (x,))
    weights = {name: torch.randn_like(value) for name, value in model.named_parameters()}
    found = []
    with torch.enable_grad():
        for net in (fast, twin):
            leaf = x.clone().requires_grad_()
            found.append(torch.autograd.grad(torch.func.functional_call(net, weights, leaf).sum(), leaf))
    close(*found)


@unfrozen_only
def test_parametrization_added_later(compiled, device):
    """weight_norm is put on a compiled layer, and taken off again."""
    model, x = nn.LayerNorm(6).to(device).eval(), torch.randn(4, 6, device=device)
    twin, fast = copy.deepcopy(model), compiled(model, (x,))
    for net in (fast, twin):
        parametrizations.weight_norm(net)
        net.parametrizations.weight.original0.mul_(3)
    close(fast(x), twin(x))
    for net in (fast, twin):
        parametrize.remove_parametrizations(net, "weight")
    close(fast(x), twin(x))


def test_batch_norm_recalibrated_through_the_compiled_model(compiled, device):
    """Calls in train mode under no_grad update the statistics, and eval calls afterwards use them."""
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).to(device).eval()
    twin, x = copy.deepcopy(model), torch.randn(2, 2, 5, 5, device=device)
    fast = compiled(model, (x,))
    close(fast(x), twin(x))
    for net in (fast, twin):
        net.train()
        for shift in range(4):
            net(x * 3 + shift)
        net.eval()
    close(model.state_dict(), twin.state_dict())
    close(fast(x), twin(x))


@unfrozen_only
def test_environment_variable_changes(compiled, device, monkeypatch):
    """A switch that the model reads with os.getenv is read in each call."""

    def model(x):
        return x.relu() + 1 if os.getenv("MODEL_SWITCH") == "on" else x.tanh() - 1

    x = torch.randn(6, device=device)
    monkeypatch.setenv("MODEL_SWITCH", "on")
    fast = compiled(model, (x,))
    for setting in ("on", "off"):
        monkeypatch.setenv("MODEL_SWITCH", setting)
        close(fast(x), model(x))


def test_memoised_helper_runs_once(compiled, device):
    """A table that an lru_cache function draws at random is drawn once, and is the same in each call."""

    @functools.lru_cache
    def projection(width):
        return torch.randn(width, width, device=device)

    def model(x):
        return (x @ projection(x.shape[-1])).relu()

    x = torch.randn(2, 8, device=device)
    fast = compiled(model, (x,))
    for _ in range(3):
        close(fast(x), model(x))


def test_callbacks_differ_only_in_defaults(compiled, device):
    """Lambdas made in a loop share their code, and each keeps its own default argument."""

    def model(x, shift):
        return shift(x).tanh()

    x, shifts = torch.randn(6, device=device), [lambda x, by=by: x + by for by in range(3)]
    fast = compiled(model, (x, shifts[0]))
    for shift in shifts:
        close(fast(x, shift), model(x, shift))


def test_checkpoint_is_assigned(compiled, device):
    """load_state_dict(assign=True) replaces the parameters themselves."""
    model, x = mlp(device).eval(), torch.randn(4, 6, device=device)
    fast = compiled(model, (x,))
    for _ in range(2):
        other = mlp(device).eval()
        fast.load_state_dict(other.state_dict(), assign=True)
        close(fast(x), other(x))
