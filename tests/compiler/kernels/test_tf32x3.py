"""float32 GEMMs on the tensor cores are as accurate as float32, over its whole range."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from triton.runtime import interpreter

from compiler.build.triton_private import compile_request
from compiler.ir.device import TARGETS
from compiler.kernels import registry
from tests.compiler.kernels.gemms import best_of, gemm_spec, run_with
from tests.support import expected, problems

LARGEST = torch.finfo(torch.float32).max
TILE = {"block_m": 64, "block_n": 64, "block_k": 32, "warps": 4, "stages": 3}


def _truncated(values, exponents, bits):
    unit = np.ldexp(1.0, np.maximum(exponents, -125) - bits)
    return np.trunc(values / unit) * unit


def _tensor_core_dot(builder, left, right, total, *options):
    """Operands lose 13 bits. Eight products and the total are aligned, with two spare bits, and truncated."""
    a, b = ((each.data.view(np.int32) & -0x2000).view(np.float32).astype(np.float64) for each in (left, right))
    result = total.data
    for start in range(0, a.shape[1], 8):
        terms = np.concatenate([a.T[start : start + 8, :, None] * b[start : start + 8, None], result[None]])
        exact = _truncated(terms, np.frexp(np.abs(terms).max(0))[1], 26).sum(0)
        result = _truncated(exact, np.frexp(exact)[1], 24).astype(np.float32)
    return interpreter.TensorHandle(result, total.dtype.scalar)


@pytest.fixture(autouse=True)
def tensor_cores(monkeypatch):
    """The interpreter would multiply in full precision."""
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", _tensor_core_dot)


def assert_right(function, inputs, variant, **knobs):
    ours, _ = run_with(function, inputs, variant, **TILE | knobs)
    assert not problems([ours], *expected(function, inputs))
    return ours


# How each operand is drawn, and the length of the sums.
RANGES = {
    "normal": (torch.randn, torch.randn, 272),
    "short sums of one sign": (torch.rand, torch.rand, 64),
    "long sums of one sign": (torch.rand, torch.rand, 2048),
    "tiny by huge": (lambda *s: torch.randn(s) * 1e-37, lambda *s: torch.randn(s) * 1e30, 272),
    "huge by subnormal": (lambda *s: torch.randn(s) * 1e30, lambda *s: torch.randn(s) * 1e-41, 272),
    "tiny results": (lambda *s: torch.randn(s) * 1e-19, lambda *s: torch.randn(s) * 1e-19, 272),
    "all scales": (lambda *s: (torch.randn(s) * 8).exp(), lambda *s: torch.randn(s), 272),
}


@pytest.mark.parametrize("name", RANGES)
def test_it_is_as_accurate_as_float32(name, device):
    left, right, depth = RANGES[name]
    torch.manual_seed(0)
    side = 128 if depth < 256 else 64
    inputs = [left(side, depth).to(device), right(side, depth).to(device)]
    assert_right(F.linear, inputs, "pointers_tf32x3", split=1)


@pytest.mark.parametrize(("variant", "knobs"), [("descriptors_tf32x3", {}), ("pointers_tf32x3", {"split": 2})])
def test_infinities_nan_and_the_largest_values_act_as_in_eager(variant, knobs, device):
    torch.manual_seed(0)
    x, w = torch.randn(130, 132), torch.randn(62, 132) * 0.1
    x[0, 3], x[1, 3], x[2, 5], x[3, 7], x[4, 9], x[4, 130] = math.inf, -math.inf, math.nan, LARGEST, math.inf, -math.inf
    w[0, 3], w[1, 3], w[2, 3] = 0, 1e-44, 1
    x.view(torch.int32)[5, 1] = 0x7FFFFFFF  # Rounding its bits wraps round.
    x.view(torch.int32)[6, 1] = 0x7F800001  # TF32 would read it as infinity.
    ours = assert_right(F.linear, [x.to(device), w.to(device)], variant, **knobs).cpu()
    assert ours[0, 0].isnan() and ours[0, 2] == math.inf and ours[[2, 5, 6]].isnan().all()
    torch.testing.assert_close(ours[3], F.linear(x, w)[3])
    torch.testing.assert_close(ours[7:], F.linear(x, w)[7:])


def test_a_convolution_with_an_infinite_pixel(device):
    torch.manual_seed(0)
    x, w = torch.randn(2, 12, 11, 12, device=device), torch.randn(40, 12, 3, 3, device=device)
    x[0, 1, 0, 0] = math.inf
    with torch.backends.cudnn.flags(enabled=False):  # Winograd's transform would spread it.
        assert_right(lambda x, w: F.conv2d(x, w, padding=1).relu(), [x, w], "pointers_tf32x3", block_m=128, split=1)


def test_two_gemms_of_a_gate(device):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device) for shape in ((100, 96), (60, 96), (60, 96))]
    assert_right(lambda x, w, v: F.linear(x, w).relu() * F.linear(x, v), inputs, "descriptors_tf32x3", block_n=32)


def test_it_is_the_default_only_where_it_should_win():
    spec = gemm_spec(F.linear, (4096, 1024), (1024, 1024), dtype=torch.float32)
    first = {arch: registry.suggestions(spec, gpu)[0].variant for arch, gpu in TARGETS.items()}
    assert (first["sm90"], first["sm80"]) == ("descriptors_tf32x3", "pointers_tf32x3")
    assert first["sm75"] == first["sm89"] == first["sm100"] == first["gfx942"] == "library"
    assert not any("tf32x3" in name for name in registry.spaces(replace(spec, tf32=True), TARGETS["sm90"]))


def test_it_builds_for_hopper_without_spills():
    spec, gpu = gemm_spec(F.linear, (4096, 1024), (1024, 1024), dtype=torch.float32), TARGETS["sm90"]
    [source] = registry.sources(spec, best_of(spec, gpu, "descriptors_tf32x3"), gpu)
    code = compile_request(source.request("sm90")).asm["sass"]
    assert "HGMMA" in code and "STL" not in code
