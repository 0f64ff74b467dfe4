import torch
from torch import nn
from torch.testing import assert_close

from compiler.frontend import controller_of


class Formula(nn.Module):
    """`formula(self, *inputs)` over the given layers and parameters."""

    def __init__(self, formula, **parts):
        super().__init__()
        self.formula = formula
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.formula(self, *inputs)


def network(device="cpu"):
    layers = nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.25), nn.Linear(8, 3)
    return nn.Sequential(*layers).to(device)


def executable_of(fast):
    [program] = controller_of(fast).programs
    return program.executable


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same(use, fast, twin, **tolerances):
    """What `use(model)` returns, and the gradients and state that it leaves, from the same seed."""
    outcomes = []
    for model in (fast, twin):
        torch.manual_seed(1)
        outcomes.append((use(model), gradients(model), model.state_dict()))
    assert_close(*outcomes, **{"rtol": 1e-4, "atol": 1e-5} | tolerances)


def backward_of(*inputs):
    def use(model):
        result = model(*inputs)
        result.square().sum().backward()
        return result

    return use
