"""Training steps give eager's results, gradients and state."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from tests.contract.public.support import (
    close,
    gradients,
    mlp,
    train_beside_eager,
)


def test_layers_are_unfrozen_later(compiled, device):
    """requires_grad is switched off and on between steps, and the gradients follow."""
    model = mlp(device)
    model[0].requires_grad_(False)

    def before(net, step):
        net[0].requires_grad_(step % 2 == 1)

    train_beside_eager(compiled, model, lambda step: (torch.randn(4, 6, device=device),), 4, before)


def test_gradients_accumulate(compiled, device):
    """Several backward passes, some after later forward passes, add up in .grad."""
    model = mlp(device)
    twin, batches = copy.deepcopy(model), torch.randn(4, 4, 6, device=device)
    with torch.enable_grad():
        fast = compiled(model, (batches[0],))
        for net in (fast, twin):
            net(batches[0]).square().mean().backward()
            for loss in [net(batch).square().mean() for batch in batches[1:]]:
                loss.backward()
    close(gradients(model), gradients(twin))


def test_unused_head_gets_no_gradient(compiled, device):
    """The parameters behind a result that the loss ignores keep .grad None."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 2), nn.Linear(6, 2)

        def forward(self, x):
            x = self.trunk(x).tanh()
            return self.first(x), (self.second(x) * 0).sqrt().detach() + self.second(x)

    model, x = Net().to(device), torch.randn(4, 6, device=device)
    twin = copy.deepcopy(model)
    with torch.enable_grad():
        fast = compiled(model, (x,))
        for head in (0, 1):
            for net in (fast, twin):
                net.zero_grad()
                net(x)[head].sum().backward()
            close(gradients(model), gradients(twin))


def test_weight_and_spectral_norm_train(compiled, device):
    """Parametrized layers train as in eager, with one power iteration for each call."""
    first, second = parametrizations.weight_norm(nn.Linear(6, 8)), parametrizations.spectral_norm(nn.Linear(8, 3))
    model = nn.Sequential(first, nn.ReLU(), second).to(device)
    train_beside_eager(compiled, model, lambda step: (torch.randn(4, 6, device=device),))


def test_custom_function_shared_and_in_place(compiled, device):
    """A custom Function gets one tensor twice and adds in place, and its own backward is used."""

    class Mix(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            result = a * b
            result += a
            return result

        @staticmethod
        def backward(ctx, gradient):
            a, b = ctx.saved_tensors
            return gradient * (b + 1), gradient * a * 0.5

    class Net(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return Mix.apply(y, y)

    train_beside_eager(compiled, Net(6, 3).to(device), lambda step: (torch.randn(4, 6, device=device),))


def test_hook_and_retain_grad_on_an_activation(compiled, device):
    """A hook on an activation changes its gradient, and retain_grad keeps that gradient."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(6, 5), nn.Linear(5, 2)

        def forward(self, x):
            hidden = self.first(x).tanh()
            hidden.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
            hidden.retain_grad()
            return self.second(hidden), hidden

    model, x = Net().to(device), torch.randn(4, 6, device=device)
    twin, kept = copy.deepcopy(model), []
    with torch.enable_grad():
        fast = compiled(model, (x,))
        for net in (fast, twin):
            result, hidden = net(x)
            result.sum().backward()
            kept.append(hidden.grad)
    close(gradients(model), gradients(twin))
    close(*kept)


def test_cumulative_batch_norm(compiled, device):
    """momentum=None averages the statistics over all batches so far."""
    model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.BatchNorm1d(4, momentum=None), nn.SiLU()).to(device)
    train_beside_eager(
        compiled,
        model,
        lambda step: (torch.randn(8, 6, device=device) + step,),
        4,
        tolerance=1e-3,
        may_run_eagerly=True,
    )


def test_embedding_max_norm_and_padding(compiled, device):
    """max_norm rescales the rows that each call looks up, and the padding row gets no gradient."""
    model = nn.Sequential(nn.Embedding(12, 4, max_norm=1.0, padding_idx=0), nn.Linear(4, 2)).to(device)
    train_beside_eager(compiled, model, lambda step: (torch.tensor([0, 1, 1, 2], device=device) * (step + 1),))


def test_checkpointed_dropout_uses_one_mask(compiled, device):
    """The backward pass of a checkpointed block sees the dropout mask of its forward pass."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 3))

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=False)

    train_beside_eager(compiled, Net().to(device), lambda step: (torch.randn(4, 6, device=device),))


def test_gradient_at_clipping_bounds(compiled, device):
    """bfloat16 values that lie exactly on a rounded bound get eager's gradient."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(4, dtype=torch.bfloat16))

        def forward(self, x):
            y = x * self.gain
            return F.hardtanh(y, -0.7, 0.7) + 2 * y.clamp(-0.3, 0.3)

    model = Net().to(device)
    twin = copy.deepcopy(model)
    with torch.enable_grad():
        fast = compiled(model, (torch.tensor([0.1, 0.5, 2, -1], device=device).bfloat16(),))
        for net in (fast, twin):
            net(torch.tensor([0.7, -0.7, 0.3, -0.3], device=device).bfloat16()).sum().backward()
    close(gradients(model), gradients(twin), 2e-2)


def test_jacobian_by_batched_gradients(compiled, device):
    """autograd.grad with is_grads_batched=True works on the result of a training call."""
    model, x = mlp(device), torch.randn(6, device=device, requires_grad=True)
    with torch.enable_grad():
        fast = compiled(model, (x,))
        rows = torch.eye(3, device=device)
        close(*[torch.autograd.grad(net(x), x, rows, is_grads_batched=True) for net in (fast, model)])


def test_fake_quantization_is_toggled(compiled, device):
    """An observer goes on updating its range in training, and stops when it is disabled."""
    from torch.ao.quantization import FakeQuantize, disable_observer

    model = nn.Sequential(nn.Linear(6, 4), FakeQuantize(), nn.Tanh()).to(device)

    def before(net, step):
        if step == 2:
            net.apply(disable_observer)

    train_beside_eager(
        compiled, model, lambda step: (torch.randn(4, 6, device=device) * (step + 1),), 4, before, may_run_eagerly=True
    )


def test_backward_hook_added_later(compiled, device):
    """A full backward hook that is put on a layer after some steps changes the gradients from then on."""

    def before(net, step):
        if step == 1:
            net[1].register_full_backward_hook(lambda module, into, out: (into[0] * 3,))

    train_beside_eager(compiled, mlp(device), lambda step: (torch.randn(4, 6, device=device),), 3, before)


def test_saved_tensor_hooks_apply(compiled, device):
    """Hooks that compress what autograd saves are used for a compiled call too, in train and in eval mode."""
    for training in (True, False):
        model, x = mlp(device).train(training), torch.randn(4, 6, device=device)
        twin = copy.deepcopy(model)
        with torch.enable_grad():
            fast = compiled(model, (x,))
            for net in (fast, twin):
                net(x).sum().backward()
                with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):
                    result = net(x)
                result.sum().backward()
        close(gradients(model), gradients(twin), 1e-2)
