import warnings

import pytest
import torch

from autotune.backend import telling
from nbtune.backend import FallbackWarning


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    telling._reports.clear()
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        yield
