"""A backward pass keeps the input of a chain of cheap ops, and not its links."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.compiler.engine.support import Formula, assert_same, backward_of, executable_of
from tests.compiler.frontend.support import prepared
from tests.models.support import executor_for

ROWS, WIDTH = 16, 64


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x.pow(3))))


def kept(executable, dtype):
    """How many tensors of the hidden layer's size."""
    plans = executable.passes().plans
    saved = (executable.plan.buffers[buffer] for buffer in plans.carried[0])
    return sum(each.dtype == dtype and each.numel == ROWS * WIDTH for each in saved)


def compiled_pair(formula, device, dtype=torch.float32, disable=()):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Formula(formula, up=nn.Linear(8, WIDTH), down=nn.Linear(WIDTH, 8)).to(device, dtype))
    x = torch.randn(ROWS, 8, device=device, dtype=dtype)
    return prepared(models[0], x, executor=executor_for(device), disable=frozenset(disable))[0], models[1], x


@pytest.mark.parametrize(("disable", "count"), [((), 2), (["rematerialization"], 4)])
def test_an_activation_that_is_written_out_keeps_its_input_and_its_result(disable, count, device):
    fast, twin, x = compiled_pair(lambda self, x: self.down(gelu(self.up(x))), device, disable=disable)
    assert_same(backward_of(x), fast, twin, rtol=1e-3, atol=1e-4)
    executable = executable_of(fast)
    assert kept(executable, torch.float32) >= count if disable else kept(executable, torch.float32) == count
    tanhs = [step for step in executable.plan.steps if step.phase == "backward" and "tanh" in step.spec.op_names]
    assert len(tanhs) == (not disable)


def test_a_draw_is_never_repeated(device):
    fast, twin, x = compiled_pair(
        lambda self, x: self.down(gelu(gelu(self.up(x)) * torch.rand(ROWS, WIDTH, device=x.device))), device
    )
    assert_same(backward_of(x), fast, twin, rtol=1e-3, atol=1e-4)
    assert "rematerialization" in executable_of(fast).options


def test_float32_logits_are_not_kept(device):
    def loss(self, x):
        logits = self.up(x).float()
        return (logits - logits.logsumexp(-1, keepdim=True)).exp().square().sum() + functional.softplus(logits).mean()

    fast, twin, x = compiled_pair(loss, device, torch.float16)
    assert_same(backward_of(x), fast, twin, rtol=2e-2, atol=2e-2)
    assert (kept(executable_of(fast), torch.float32), kept(executable_of(fast), torch.float16)) == (0, 1)


def test_a_large_operand_of_a_gemm_is_written_again(device, monkeypatch):
    monkeypatch.setattr("compiler.passes.rematerialization._WORTH_A_PASS", ROWS * WIDTH * 4)
    fast, twin, x = compiled_pair(lambda self, x: self.down(gelu(self.up(x))), device)
    assert_same(backward_of(x), fast, twin, rtol=1e-3, atol=1e-4)
    assert kept(executable_of(fast), torch.float32) == 1
