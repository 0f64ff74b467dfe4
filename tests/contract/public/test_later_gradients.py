"""Gradients of functions, and of models in eval mode."""

import copy

import torch
from torch import nn
from torch.autograd import forward_ad

from tests.contract.public.support import (
    close,
    gradients,
    mlp,
    unfrozen_only,
)


@unfrozen_only
def test_adapter_switched_before_backward(compiled, device):
    """Two calls with different settings of the model feed one loss; each gets the gradient of its own setting."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.adapters = nn.ModuleDict({"a": nn.Linear(6, 6), "b": nn.Linear(6, 6)})
            self.active = "a"

        def forward(self, x):
            return (x + self.adapters[self.active](x)).tanh()

    model, x = Net().to(device).eval(), torch.randn(4, 6, device=device)
    twin, fast = copy.deepcopy(model), compiled(model, (x,))
    with torch.enable_grad():
        for net in (fast, twin):
            first = net(x)
            net.active = "b"
            (first - 2 * net(x)).square().sum().backward()
    close(gradients(model), gradients(twin))


def test_forward_mode_tangents_survive(compiled, device):
    """A dual tensor's tangent comes out of the compiled call."""
    model, x = mlp(device).eval(), torch.randn(4, 6, device=device)
    fast = compiled(model, (x,))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        got, want = (forward_ad.unpack_dual(net(dual)).tangent for net in (fast, model))
    assert got is not None, "the tangent is lost"
    close(got, want)


def test_func_transforms_around_and_within(compiled, device):
    """vmap and grad work on a compiled function and inside one, and keep a custom backward."""

    class Clipped(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return x * x

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            return (2 * ctx.saved_tensors[0] * gradient).clamp(-1, 1)

    def loss(x):
        return Clipped.apply(x).sum()

    def slope(x):
        return torch.func.grad(loss)(x) + 1

    small, large = torch.rand(5, device=device) * 0.4, torch.randn(3, 5, device=device) * 4
    around, within = compiled(loss, (small,)), compiled(slope, (small,), may_run_eagerly=True)
    close(torch.vmap(torch.func.grad(around))(large), torch.vmap(torch.func.grad(loss))(large))
    close(within(large[0]), slope(large[0]))


def test_branch_on_requires_grad(compiled, device):
    """A model that asks whether its input needs a gradient takes the branch that eager takes."""

    def model(x):
        y = x * 3
        return y.sigmoid() if y.requires_grad else (y > 0).float()

    x = torch.randn(6, device=device)
    fast = compiled(model, (x,))
    with torch.enable_grad():
        for leaf in (x, x.clone().requires_grad_()):
            close(fast(leaf), model(leaf))


def test_forces_from_autograd_within_the_model(compiled, device):
    """A model that turns gradients on and differentiates within forward works under no_grad."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = mlp(device)

        def forward(self, x):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                return -torch.autograd.grad(self.energy(x).sum(), x)[0]

    model = Net().eval()
    fast = compiled(model, (torch.randn(4, 6, device=device),), may_run_eagerly=True)
    for _ in range(2):
        x = torch.randn(4, 6, device=device)
        close(fast(x), model(x))
