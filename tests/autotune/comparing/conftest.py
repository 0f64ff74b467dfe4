import pytest
import torch
from torch import nn

from autotune.comparing import measuring
from tests.notebook_ext.conftest import shell  # noqa: F401


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(measuring, "_TIMING_SECONDS", 0.02)


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)).eval()


@pytest.fixture
def x():
    return torch.randn(16, 32)
