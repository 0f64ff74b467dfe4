"""A gradient penalty differentiates the `backward` of a model's own autograd function, as far as eager does."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtune
from tests.contract.public.support import close


class FromInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


class FromOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class FromIntermediate(FromOutput):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()


class PartlyConstant(FromInput):
    @staticmethod
    def backward(ctx, gradient):
        [x] = ctx.saved_tensors
        with torch.no_grad():
            constant = 3 * x
        return gradient * constant * x


class WhollyConstant(FromInput):
    @staticmethod
    @torch.no_grad()
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


class Net(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.activation, self.last = nn.Linear(8, 8), activation, nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.activation(self.first(x))).tanh()


ACTIVATIONS = {
    each.__name__: lambda x, each=each: each.apply(x)
    for each in (FromInput, FromOutput, FromIntermediate, PartlyConstant, WhollyConstant)
}
ACTIVATIONS["checkpointed"] = lambda x: checkpoint(ACTIVATIONS["FromInput"], x, use_reentrant=False)


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_gradient_penalty(device, name, mode):
    model, x = Net(ACTIVATIONS[name]).to(device).train(mode == "train"), torch.randn(4, 8, device=device)

    def penalized(net):
        loss = net(x).sin().sum()
        [gradient] = torch.autograd.grad(loss, model.first.weight, create_graph=True)
        return gradient, torch.autograd.grad(loss + gradient.square().sum(), list(model.parameters()))

    fast = nbtune.compile(model, x, strict=True)
    close(penalized(fast), penalized(model))
    assert fast.report.calls == {"compiled": 1, "eager": 0} and not fast.report.fallbacks
