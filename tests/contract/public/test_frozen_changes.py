"""A frozen model follows every change that torch can see, and every one that is made through it."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from compiler.engine.program import Program
from tests.contract.public.support import close

pytestmark = pytest.mark.parametrize("freeze", [True], ids=["frozen"])
GAIN = 1.0


class Net(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
        self.extras, self.scales, self.table = nn.Sequential(), [1.0], torch.ones(4, 1, 1)

    def forward(self, x):
        return self.extras(self.act(self.norm(self.conv(x)))) * self.scales[0] * self.table.exp() * GAIN + self.shift

    def double_quietly(self):
        self.conv.weight.data.mul_(2)


def step(optimizer, **options):
    def change(model, fast, patch):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer(model.parameters(), lr=0.1, **options).step()

    return change


def other(model):
    return Net().to(model.conv.weight.device).state_dict()


CHANGES = {
    "in place": lambda model, fast, patch: model.conv.weight.mul_(2),
    "init": lambda model, fast, patch: nn.init.normal_(model.norm.bias),
    "assign": lambda model, fast, patch: model.load_state_dict(other(model), assign=True),
    "new data": lambda model, fast, patch: setattr(model.conv.weight, "data", model.conv.weight * 2),
    "new layer": lambda model, fast, patch: setattr(model, "act", nn.Tanh()),
    "added layer": lambda model, fast, patch: model.extras.append(nn.Tanh()),
    "attribute": lambda model, fast, patch: setattr(model.norm, "eps", 1.0),
    "list": lambda model, fast, patch: model.scales.insert(0, 3.0),
    "hook": lambda model, fast, patch: model.act.register_forward_hook(lambda module, args, out: out + 1),
    "pruning": lambda model, fast, patch: prune.l1_unstructured(model.conv, "weight", 0.5),
    "statistics": lambda model, fast, patch: (model.train()(model.conv.weight.new_ones(2, 2, 5, 5)), model.eval()),
    "fused step": step(torch.optim.AdamW, fused=True),
    "foreach step": step(torch.optim.SGD, foreach=True),
    "global": lambda model, fast, patch: patch.setitem(globals(), "GAIN", 2.0),
    "class attribute": lambda model, fast, patch: patch.setattr(Net, "shift", 1.0),
    "torch's class": lambda model, fast, patch: patch.setattr(nn.ReLU, "forward", lambda self, x: x.sin()),
    "data through a child": lambda model, fast, patch: fast.conv.weight.data.mul_(2),
    "data through parameters": lambda model, fast, patch: next(fast.parameters()).data.mul_(2),
    "data through a method": lambda model, fast, patch: fast.double_quietly(),
    "data through an attribute": lambda model, fast, patch: fast.table.data.mul_(2),
    "data through a parent": lambda model, fast, patch: next(nn.Sequential(fast).parameters()).data.mul_(2),
    "data, then refresh": lambda model, fast, patch: (model.double_quietly(), fast.refresh()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(compiled, device, monkeypatch, name):
    model, x = Net().to(device).eval(), torch.randn(2, 2, 5, 5, device=device)
    model.table = model.table.to(device)
    fast = compiled(model, x)
    before = [fast(x) for _ in range(3)][-1]
    CHANGES[name](model, fast, monkeypatch)
    for _ in range(3):
        close(fast(x), model(x))
    assert not torch.allclose(before, model(x))


def test_an_unchanged_model_folds_nothing_again(compiled, device, monkeypatch):
    model, x = Net().to(device).eval(), torch.randn(2, 2, 5, 5, device=device)
    model.table = model.table.to(device)
    fast = compiled(model, x)
    fast(x)
    monkeypatch.setattr(Program, "refresh", None)
    for _ in range(3):
        model.eval(), fast.training, fast.report, x.requires_grad_().register_hook(print)
        close(fast(x), model(x))


def test_a_model_that_changes_between_most_calls_stops_folding(compiled, device):
    model, x = (
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).to(device).eval(),
        torch.randn(1, 2, 4, 4).to(device),
    )
    fast = compiled(model, x)
    for _ in range(20):
        model[1].bias.add_(1)
        close(fast(x), model(x))
    assert any("between most of them" in note for note in fast.report.notes)


def test_weights_that_were_made_in_inference_mode(compiled, device):
    with torch.inference_mode():
        model, x = (
            nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).to(device).eval(),
            torch.randn(1, 2, 4, 4).to(device),
        )
        fast = compiled(model, x)
        for _ in range(3):
            model[0].weight.mul_(2)
            close(fast(x), model(x))
