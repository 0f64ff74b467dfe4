"""Workloads small enough for a test."""

import torch
from torch import nn


class Determinant(nn.Module):
    def forward(self, matrix):
        return torch.linalg.det(matrix)


def tiny(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model.to(device).eval(), lambda: (torch.randn(2, 3, 16, 16, device=device),)


def partly_supported(device):
    """Inductor leaves both ops to the library, and so spends no time in a C++ compiler."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), Determinant())
    return model.to(device).eval(), lambda: (torch.randn(64, 4, 4, device=device),)


def broken(device):
    raise RuntimeError("no such model")


def language_model(device):
    from tests.pipelines.language_models import decoder

    torch.manual_seed(0)
    return decoder("llama").eval().to(device), lambda: (torch.randint(1, 64, (1, 5), device=device),)
