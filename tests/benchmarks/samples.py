"""Workloads small enough for a test."""

import torch
from torch import nn


class WithUnsupportedOp(nn.Module):
    def forward(self, features):
        return torch.linalg.matrix_exp(features.view(2, 4, 4))


def tiny(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), WithUnsupportedOp()
    return nn.Sequential(*layers).to(device).eval(), lambda: (torch.randn(2, 3, 16, 16, device=device),)


def product(device):
    """Inductor leaves this to the library, and so spends no time in a C++ compiler."""
    return nn.Linear(8, 8, bias=False, device=device).eval(), lambda: (torch.randn(2, 8, device=device),)


def broken(device):
    raise RuntimeError("no such model")
