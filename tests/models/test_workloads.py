"""Small versions of the benchmarks run whole in generated kernels, and in no more of them than expected."""

import pytest
import torch

import nbtune
from tests.models import workloads
from tests.models.support import assert_right, executor_for, launches, realistic

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid")

LAYER = 7  # Two norms, attention, and four products that take the activation and the residual sums with them.
CASES = {
    # One for each convolution with its norm, residual sum and ReLU; two pools; the classifier.
    workloads.resnet_basic: (torch.float16, 6 + 2 + 1),
    workloads.resnet_bottleneck: (torch.float16, 8 + 2 + 1),
    # The average of one pixel needs no kernel.
    workloads.resnext: (torch.float32, 8 + 1 + 1),
    # Shifts and windows are free. The embedding's norm joins the next. Merging takes two, and the head three.
    workloads.swin: (torch.float16, 3 * LAYER + 1 + 2 + 3),
    # Six convolutions, a norm, and one to subtract the mean colour. The pixel shuffle costs nothing.
    workloads.swinir: (torch.float16, 2 * LAYER + 6 + 1 + 1),
    # The patch embedding, and the head with its norm.
    workloads.vit: (torch.bfloat16, 2 * LAYER + 1 + 2),
    # The embeddings with their norm, and the pooler.
    workloads.bert: (torch.float16, 2 * LAYER + 1 + 1),
    # The rotary embedding is part of attention. The last norm, and the logits.
    workloads.llama: (torch.bfloat16, 2 * LAYER + 1 + 1),
    # 61 products, 4 attentions, 29 norms, and 3 pointwise kernels.
    workloads.controlnet: (torch.float16, 97),
}


@pytest.mark.parametrize("build", CASES)
@torch.no_grad()
def test_right_in_the_expected_number_of_kernels(build, device):
    dtype, expected = CASES[build]
    model, draw = realistic(build, dtype, device)
    fast = nbtune.compile(model, draw(), freeze=True, strict=True, executor=executor_for(device))
    assert_right(fast, model, *draw())
    assert (fast.report.fallbacks, launches(fast.report)) == ([], expected)
    if device == "cpu":
        assert (fast.report.triton_kernels, fast.report.library_calls) == (expected, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("freeze", [False, True], ids=["guarded", "frozen"])
def test_resnet18_in_half_precision_with_gradients_left_on(freeze):
    from torchvision.models import resnet18

    model, draw = realistic(lambda: (resnet18(), lambda: (torch.randn(1, 3, 224, 224),)), torch.float16, "cuda")
    fast = nbtune.compile(model, draw(), freeze=freeze, strict=True)
    assert_right(fast, model, *draw())
    assert (fast.report.mode, fast.report.fallbacks) == ("gpu", [])
    assert fast.report.triton_kernels > 0 and fast(*draw()).requires_grad
