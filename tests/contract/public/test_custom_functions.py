"""A model's own autograd function, whose `backward` is traced long before it runs."""

import math
import sys
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtune
from tests.contract.public.support import close

SCALE, STATE = 1.0, types.SimpleNamespace(scale=1.0)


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


class FromContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale, ctx.sizes = STATE.scale, x.shape
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return sum(ctx.scale * math.pi * gradient.view(ctx.sizes).to(torch.float32) / size for size in gradient.shape)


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
    for each in (FromInput, FromOutput, FromContext, FromIntermediate, PartlyConstant, WhollyConstant)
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


class CountsGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.total.add_(gradient.abs().sum())
        return 2 * gradient, None


def test_a_backward_that_writes_to_a_buffer_under_create_graph(device):
    model, x = Net(lambda x: CountsGradients.apply(x, model.total)).to(device).eval(), torch.randn(4, 8, device=device)

    def gradient_and_total(net):
        model.total = torch.zeros((), device=device)
        return torch.autograd.grad(net(x).sum(), model.first.weight, create_graph=True), model.total

    fast = nbtune.compile(model, strict=True)
    close(gradient_and_total(fast), gradient_and_total(model))
    assert fast.report.calls == {"compiled": 1, "eager": 0}


class Settings:
    scale = 1.0


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.state = STATE
        return x * 1


class ReadsGlobal(Identity):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * SCALE


class ReadsClass(Identity):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * Settings.scale


class ReadsObject(Identity):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.state.scale


class AppliesAnother(Identity):
    @staticmethod
    def backward(ctx, gradient):
        return FromIntermediate.apply(gradient)


class AsksForTheMode(Identity):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * (2 if torch.is_grad_enabled() else 1)


class Draws(Identity):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand_like(gradient)


class TakesNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first if second is None else 2 * first + second


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        (lambda x: ReadsGlobal.apply(x), "reads `SCALE`"),
        (lambda x: ReadsClass.apply(x), "reads `scale`"),
        (lambda x: ReadsObject.apply(x), "reads `scale`"),
        (lambda x: AppliesAnother.apply(x), "applies another"),
        (lambda x: AsksForTheMode.apply(x), "whether gradients are enabled"),
        (lambda x: Draws.apply(x), "draws random numbers"),
        (lambda x: TakesNone.apply(x)[0], "may be given None"),
    ],
    ids=["global", "class", "object", "nested", "mode", "draws", "none"],
)
def test_a_backward_that_may_do_otherwise_than_when_traced(device, activation, reason):
    model, x = Net(activation).to(device), torch.randn(4, 8, device=device)

    def penalized(net):
        torch.manual_seed(0)
        loss = net(x).sin().sum()
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in ((sys.modules[__name__], "SCALE"), (Settings, "scale"), (STATE, "scale")):
                patch.setattr(owner, name, 3.0)
            [gradient] = torch.autograd.grad(loss, model.first.weight, create_graph=True)
            return gradient, torch.autograd.grad(loss + gradient.square().sum(), list(model.parameters()))

    fast = nbtune.compile(model, strict=True)
    close(penalized(fast), penalized(model))
    assert fast.report.calls["compiled"] == 1 and reason in fast.report.fallbacks[0].reason
