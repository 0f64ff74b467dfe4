"""Real weights have ranges that random ones lack. They are downloaded from the Hugging Face Hub."""

import timm
import torch

import nbtune
from compiler.verify.accuracy import judge
from compiler.verify.reference import Upcasting


@torch.no_grad()
def test_the_plan_of_a_pretrained_resnet18_gives_eagers_logits():
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    torch.manual_seed(0)
    example, image = torch.randn(2, 1, 3, 224, 224)
    fast = nbtune.compile(model, example, strict=True)
    assert (fast.report.mode, fast.report.fallbacks) == ("cpu", [])
    assert any(kernel.kind == "convolution" for kernel in fast.report.kernels)

    ours, eager = fast(image), model(image)
    with Upcasting(torch.float64):
        reference = model(image)
    assert judge([ours], [eager], [reference]).problem is None
    assert torch.equal(ours.topk(5).indices, eager.topk(5).indices)
