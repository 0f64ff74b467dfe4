"""On sm75, which has little shared memory and no matrix units that Triton can use."""

import pytest
import torch
from torch.nn import functional

import nbtune
from compiler.build.pool import build
from compiler.frontend import controller_of
from compiler.ir.device import target_device
from compiler.kernels.registry import sources, suggestions
from tests.models import workloads
from tests.models.support import assert_right, realistic

pytestmark = pytest.mark.filterwarnings("ignore:torch.meshgrid")

TURING = target_device("sm75")


@pytest.mark.parametrize(
    "architecture",
    [
        workloads.resnext,
        workloads.swinir,
        workloads.bert,
        workloads.llama,
        pytest.param(workloads.controlnet, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_first_choices_build_and_products_go_to_the_library(architecture):
    model, draw = realistic(architecture, torch.float16)
    fast = nbtune.compile(model, draw(), freeze=True, strict=True, target="sm75")
    assert fast.report.fallbacks == []
    [program] = controller_of(fast).programs
    chosen = {spec: suggestions(spec, TURING)[0] for spec, _ in program.executable.plan.tunable()}
    products = {pick.variant for spec, pick in chosen.items() if spec.kind in ("matmul", "convolution", "attention")}
    assert products and products <= {"library", "aten", "gemv"}  # A GEMV needs no matrix units.
    written = [source for spec, pick in chosen.items() for source in sources(spec, pick, TURING)]
    assert written and not any("tl.dot" in source.text for source in written)
    assert not [error for source in written if (error := build(source, TURING).exception())]


def on_turing(function, draw):
    torch.manual_seed(0)
    fast = nbtune.compile(function, draw(), strict=True, target="sm75", executor="interpreter")
    assert_right(fast, function, *draw())
    assert fast.report.fallbacks == []
    return fast.report


def test_the_sinusoidal_timestep_embedding():
    from diffusers.models.embeddings import get_timestep_embedding

    def embed(timestep):
        return get_timestep_embedding(timestep.expand(2), 320, flip_sin_to_cos=True, downscale_freq_shift=0).half()

    report = on_turing(embed, lambda: (torch.randint(1, 1000, (1,)),))
    assert report.triton_kernels > 0 and report.library_calls == 0


def by_hand(query, key, value, bias):
    return ((query * 40**-0.5) @ key.mT + bias).softmax(-1) @ value


def fused(query, key, value, bias):
    return functional.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("attend", [by_hand, fused])
def test_attention(attend):
    report = on_turing(attend, lambda: (*torch.randn(3, 2, 2, 19, 40).half(), torch.randn(2, 19, 19).half()))
    assert report.library_calls > 0 and not any("tl.dot" in kernel.source for kernel in report.kernels)
