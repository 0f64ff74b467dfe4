"""A frozen model follows what is done through torch's and peft's own interfaces, and its folded weights are checked."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from tests.contract.public.support import close


def classifier():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)).eval()


def load_the_original(model, fast, x):
    model.load_state_dict(classifier().state_dict())


def load_through_a_parent(model, fast, x):
    nn.Sequential(fast).load_state_dict(nn.Sequential(classifier()).state_dict())


def validate_before_the_step(model, fast, x):
    fast.train()(x).square().mean().backward()
    with torch.no_grad():
        fast.eval()(x)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@pytest.mark.parametrize("change", [load_the_original, load_through_a_parent, validate_before_the_step])
def test_frozen_model_follows_torch(compiled_on_cpu, change):
    model, x = classifier(), torch.randn(2, 3, 6, 6)
    fast = compiled_on_cpu(model, x, freeze=True)
    change(model, fast, x)
    with torch.no_grad():
        close(fast(x), model(x))


@torch.no_grad()
def test_frozen_model_follows_its_adapters(compiled_on_cpu):
    import peft

    options = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model, x = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)), options).eval(), torch.randn(2, 8)
    fast = compiled_on_cpu(model, x, freeze=True)
    with fast.disable_adapter():
        assert_close(fast(x), model(x))
    assert_close(fast(x), model(x))


def test_example_of_zeros_proves_nothing():
    """Folded, these weights underflow. Not strict, since a check that fails and falls back is a right outcome."""
    model = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4)).eval().requires_grad_(False)
    model[0].weight.mul_(1e-3), model[1].running_var.fill_(1e4), model[1].weight.fill_(1e-2)
    x = (torch.randn(1, 3, 6, 6) * 3000).half()
    fast = nbtune.compile(model.half(), torch.zeros_like(x), freeze=True, executor="interpreter", compile_after=0)
    assert (fast(x) - model(x)).double().norm() / model(x).double().norm() < 0.01
    assert fast.report.triton_kernels > 0 or any(fallback.kind == "failed" for fallback in fast.report.fallbacks)
