"""`checkpoint()` within a model, on every path that runs its captured graph in place of the plan."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtune
from tests.contract.public.support import close


class Checkpointed(nn.Module):
    def __init__(self, inner, breaks=False):
        super().__init__()
        self.block, self.breaks = nn.Sequential(nn.Linear(8, 8), inner, nn.Tanh(), nn.Linear(8, 8)), breaks

    def forward(self, x):
        y = checkpoint(self.block, x, use_reentrant=False).tanh()
        return -y if self.breaks and y.sum().item() > 1e9 else y * 2


class Nested(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(checkpoint(lambda x: nn.functional.dropout(x).sin(), x, use_reentrant=False))


def seeded_step(net, x, **options):
    torch.manual_seed(0)
    y = net(x)
    return y, torch.autograd.grad(y.sin().sum(), net.block[0].weight, **options), torch.rand(2, device=x.device)


@pytest.mark.parametrize("inner", [nn.Dropout, Nested])
def test_the_check_and_the_timing_recompute_with_the_same_masks_and_draw_nothing(device, inner):
    model, x = Checkpointed(inner()).to(device), torch.randn(4, 8, device=device)
    fast = nbtune.compile(model, strict=True)
    close(seeded_step(fast, x), seeded_step(model, x))
    assert fast.report.calls == {"compiled": 1, "eager": 0} and fast.report.eager_error < 1e-5


def test_a_gradient_that_is_to_have_a_gradient(device):
    model, x = Checkpointed(nn.Dropout()).to(device), torch.randn(4, 8, device=device)
    fast = nbtune.compile(model, x, strict=True)
    close(seeded_step(fast, x, create_graph=True), seeded_step(model, x, create_graph=True))
    assert fast.report.calls["compiled"] == 1


def test_a_fragment_whose_plan_is_not_ready(device):
    fast = nbtune.compile(model := Checkpointed(nn.Dropout(), breaks=True).to(device), strict=True)
    for rows in range(4, 10):
        fast(torch.randn(rows, 8, device=device))
    x, before = torch.randn(500, 8, device=device), fast.report.calls
    close(seeded_step(fast, x), seeded_step(model, x))
    assert before["compiled"] > 1 and fast.report.calls["eager"] == before["eager"] + 1


def test_a_batch_norm_is_updated_again_by_the_recomputation(device):
    model, x = Checkpointed(nn.BatchNorm1d(8)).to(device), torch.randn(4, 8, device=device)
    twin, fast = copy.deepcopy(model), nbtune.compile(model, x, strict=True)
    close(seeded_step(fast, x), seeded_step(twin, x))
    close(model.state_dict(), twin.state_dict())
    assert "a checkpoint writes to a tensor" in fast.report.fallbacks[0].reason


def test_a_fragment_in_eval_mode_that_writes_to_a_buffer(device):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            return x + self.count.add_(1)

    model, x = Checkpointed(Counting(), breaks=True).to(device).eval(), torch.randn(4, 8, device=device)
    twin, fast = copy.deepcopy(model), nbtune.compile(model, strict=True)
    close(seeded_step(fast, x), seeded_step(twin, x))
    close(model.state_dict(), twin.state_dict())
    assert any("With gradients enabled" in note for note in fast.report.notes)
