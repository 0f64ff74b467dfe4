"""The cost model puts the right kinds of GEMM near the top, on any GPU."""

from dataclasses import replace

import pytest
import torch.nn.functional as F

from compiler.ir.device import TARGETS
from compiler.kernels import registry
from tests.compiler.kernels.gemms import gemm_spec

HOPPER, L4 = TARGETS["sm90"], replace(TARGETS["sm89"], processors=58)


def activated(x, w, b):
    return F.gelu(F.linear(x, w, b))


@pytest.mark.parametrize("gpu", [L4, TARGETS["sm80"], TARGETS["sm86"]], ids=lambda gpu: gpu.arch)
def test_smaller_gpus_get_generated_gemms(gpu):
    spec = gemm_spec(activated, (1024, 768), (3072, 768), (3072,))
    assert registry.suggestions(spec, gpu)[0].variant == "pointers"


def test_a_large_gemm_has_hoppers_best_tiles_and_the_library_first():
    first = registry.suggestions(gemm_spec(activated, (8192, 1536), (6144, 1536), (6144,)), HOPPER)[:3]
    assert sorted(candidate.variant for candidate in first) == ["descriptors", "descriptors", "library"]
    tiles = {tuple(each.knobs[name] for name in ("block_m", "block_n", "block_k", "resident")) for each in first[:2]}
    assert tiles == {(128, 256, 64, 1), (128, 128, 64, 1)}


def test_a_grouped_convolution_with_a_long_filter_is_generated():
    spec = gemm_spec(lambda x, w: F.conv1d(x, w, padding=32, groups=8), (4, 512, 600), (512, 64, 65))
    assert [candidate.variant for candidate in registry.suggestions(spec, HOPPER)[:3]] == ["pointers"] * 3


def test_a_widely_dilated_convolution_skips_its_padding():
    spec = gemm_spec(lambda x, w: F.conv2d(x, w, None, 1, 24, 24), (8, 512, 48, 48), (256, 512, 3, 3))
    [source] = registry.sources(spec, registry.suggestions(spec, HOPPER)[0], HOPPER)
    assert "x_first" in source.text
