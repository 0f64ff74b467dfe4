"""Transposed, dilated, 1-D and 3-D convolutions give eager's answer."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.kernels.gemms import run_with
from tests.support import Compiled, check, expected, problems

TILE = {"block_m": 16, "block_n": 16, "block_k": 16, "warps": 2, "stages": 2, "split": 1}
TRANSPOSED_OPS = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}
# The shapes of the image and the filter; the stride, padding, output padding, groups and dilation; other knobs.
TRANSPOSED = {
    "tiling": ((2, 16, 5, 6), (16, 12, 2, 2), (2, 0, 0, 1, 1), {}),
    "tiling, grouped": ((1, 16, 2, 3, 4), (16, 5, 2, 1, 3), ((2, 1, 3), 0, 0, 2, 1), {}),
    "even taps": ((2, 16, 5, 4), (16, 10, 4, 4), (2, 1, 0, 1, 1), {}),
    "uneven taps": ((1, 32, 5, 4), (32, 10, 3, 3), (2, 1, 1, 1, 1), {}),
    "uneven taps, masked": ((1, 12, 5, 4), (12, 10, 3, 5), ((2, 3), (1, 2), 0, 1, 1), {}),
    "uneven taps, split-K": ((1, 32, 4, 4), (32, 10, 3, 3), (2, 0, 0, 1, 1), {"split": 2, "block_k": 32}),
    "gaps between blocks": ((2, 16, 7), (16, 9, 2), (3, 0, 1, 1, 1), {}),
    "dilated": ((1, 8, 6, 5), (8, 6, 3, 3), ((1, 2), (3, 1), 0, 1, (2, 1)), {}),
    "grouped": ((2, 32, 9), (32, 6, 7), (3, 4, 2, 2, 1), {}),
    "few channels": ((1, 3, 1, 1), (3, 5, 4, 4), (1, 0, 0, 1, 1), {}),
    "three-dimensional": ((1, 16, 2, 3, 3), (16, 4, 3, 2, 3), (2, (1, 0, 1), (0, 1, 0), 1, 1), {}),
}


def draw(shapes, device, dtype=torch.float16):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def assert_right(function, inputs, variant, **knobs):
    ours, text = run_with(function, inputs, variant, **knobs)
    assert not problems([ours], *expected(function, inputs))
    return text


@pytest.mark.parametrize("name", TRANSPOSED)
def test_transposed_convolutions_with_an_epilogue(name, device):
    image, filters, geometry, knobs = TRANSPOSED[name]
    op = TRANSPOSED_OPS[len(image)]
    result = op(torch.empty(image), torch.empty(filters), None, *geometry).shape
    inputs = draw([image, filters, result[1:2], result], device)
    assert_right(lambda x, w, b, skip: (op(x, w, b, *geometry) + skip).relu(), inputs, "pointers", **TILE | knobs)


@pytest.mark.parametrize("variant", ["descriptors", "library"])
def test_a_tiling_convolution_is_a_plain_gemm(variant, device):
    inputs = draw([(2, 32, 3, 4, 5), (32, 8, 2, 2, 2), (8,)], device)
    assert_right(lambda x, w, b: F.conv_transpose3d(x, w, b, 2).relu(), inputs, variant)


@pytest.mark.parametrize("channels", [12, 16])
def test_a_tap_that_a_phase_lacks_spreads_no_infinity(channels, device):
    x, w = draw([(1, channels, 4, 4), (channels, 8, 3, 3)], device)
    x[0, 0, 1, 1] = math.inf
    ours, _ = run_with(lambda x, w: F.conv_transpose2d(x, w, None, 2), [x, w], "pointers", **TILE)
    assert ours[..., 2:5, 2:5].isinf().all() and ours.isfinite().sum() == ours.numel() - 8 * 9


def test_a_decoder_block_is_one_kernel(device):
    def block(x, w, b, mean, variance):
        return F.batch_norm(F.conv_transpose2d(x, w, b, 2, 1), mean, variance.abs() + 1).relu()

    def make_inputs():
        return [torch.randn(shape, device=device) for shape in ((1, 8, 4, 4), (8, 8, 3, 3), (8,), (8,), (8,))]

    steps = check(block, make_inputs, device).executable.plan.steps
    [label] = [step.spec.label for step in steps if step.spec.flops]
    assert label.startswith("convolution") and label.endswith("relu")


def test_a_stride_with_a_dilation_is_left_to_the_library(device):
    inputs = draw([(1, 8, 6), (8, 8, 3)], device, torch.float32)
    compiled = Compiled(lambda x, w: F.conv_transpose1d(x, w, stride=2, dilation=2), inputs, device)
    [fallback] = compiled.executable.fallbacks
    assert "both a stride and a dilation" in fallback.reason


# The shapes, the padding and dilation, whether taps are skipped, and other knobs.
PATCHES = {
    "one-dimensional": (F.conv1d, (2, 16, 70), (24, 16, 3), (1, 1), False, {}),
    "three-dimensional": (F.conv3d, (1, 16, 5, 6, 7), (24, 16, 2, 3, 2), ((1, 1, 0), 1), False, {"resident": 1}),
    "dilated": (F.conv2d, (1, 24, 17, 18), (8, 24, 3, 3), (12, 12), True, {"resident": 0}),
    "dilated, with tiles that see only padding": (F.conv1d, (1, 16, 90), (8, 16, 3), (150, 40), True, {"resident": 0}),
}


@pytest.mark.parametrize("name", PATCHES)
def test_boxes_of_pixels(name, device):
    op, image, filters, geometry, skips, knobs = PATCHES[name]
    knobs = {"block_m": 64, "block_n": 64, "block_k": 16, "stages": 3, "early_loads": 0} | knobs
    text = assert_right(lambda x, w: op(x, w, None, 1, *geometry), draw([image, filters], device), "patches", **knobs)
    assert ("x_first" in text) == skips
