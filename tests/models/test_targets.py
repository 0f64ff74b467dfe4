"""Convolutions, products, norms and attention build for GPUs that are not here."""

import pytest
import torch

import nbtune
from compiler.frontend import controller_of
from compiler.ir.device import TARGETS
from compiler.kernels.registry import suggestions
from tests.models import workloads
from tests.models.support import realistic


@pytest.mark.parametrize(
    "target", ["sm80", pytest.param("sm86", marks=pytest.mark.slow), "sm90", "sm100", "sm120", "gfx942"]
)
@pytest.mark.parametrize("architecture", [workloads.resnet_basic, workloads.llama])
@torch.no_grad()
def test_generated_products_build(architecture, target):
    model, draw = realistic(architecture, torch.float16)
    fast = nbtune.compile(model, draw(), freeze=True, strict=True, target=target)
    products = [spec for spec, _ in controller_of(fast).programs[0].executable.plan.tunable() if spec.flops]
    assert fast.report.fallbacks == []
    assert any(suggestions(spec, TARGETS[target])[0].settings for spec in products)
