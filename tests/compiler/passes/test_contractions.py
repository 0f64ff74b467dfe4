"""A sum over a broadcast product becomes a GEMM, where that is as accurate."""

import pytest
import torch

from tests.plans import plan_of
from tests.support import check


def outer(a, b):
    return (a[:, :, None] * b[None]).sum(1)


def shuffled(a, b):
    return (a[:, None] * b[..., None, :, :].expand(-1, -1, 64, -1, -1)).sum((-1, 3), keepdim=True)


def interleaved(a, b):
    return (a[:, None, :, :] * b[:, None]).sum(-1).relu()


CASES = {
    "plain": (outer, [(128, 96), (96, 90)], torch.float16),
    "float32 in pieces": (outer, [(64, 384), (384, 48)], torch.float32),
    "batched, over two dimensions": (shuffled, [(2, 64, 8, 8), (2, 128, 8, 8)], torch.bfloat16),
    "columns among the rows": (interleaved, [(8, 16, 64), (128, 64)], torch.float32),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_a_gemm(name, device):
    function, shapes, dtype = CASES[name]
    compiled = check(function, lambda: [torch.randn(shape, device=device).to(dtype) for shape in shapes], device)
    assert "matmul" in [step.spec.kind for step in compiled.executable.plan.steps]


KEPT = {
    "small": (outer, [(16, 16), (16, 16)], torch.float32),
    "float64": (outer, [(128, 128), (128, 128)], torch.float64),
    "integers": (outer, [(128, 128), (128, 128)], torch.int32),
    "a matrix by a vector": (lambda a, b: (a * b).sum(1), [(2048, 512), (512,)], torch.float16),
    "summed over the rows": (lambda a, b: (a[:, :, None] * b).sum(0), [(128, 128), (128, 128)], torch.float16),
    "no even pieces": (outer, [(64, 257), (257, 64)], torch.float32),
}


@pytest.mark.parametrize("name", KEPT)
def test_it_stays_a_sum(name):
    function, shapes, dtype = KEPT[name]
    assert "sum_as_gemm" not in plan_of(function, [torch.ones(shape, dtype=dtype) for shape in shapes]).options


def test_it_is_never_rounded_to_tf32():
    inputs = [torch.ones(128, 128), torch.ones(128, 128)]
    assert "sum_as_gemm" in plan_of(outer, inputs).options
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert "sum_as_gemm" not in plan_of(outer, inputs).options
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_a_weight_that_matmul_broadcasts_is_read_by_one_gemm(device):
    def last_rows(x, weight):
        return x[:, -2:] @ weight.T

    compiled = check(last_rows, lambda: [torch.randn(shape, device=device) for shape in [(4, 9, 32), (48, 32)]], device)
    anchors = [
        node for step in compiled.executable.plan.steps if step.spec.kind == "matmul" for node in step.spec.anchors
    ]
    assert [(node.op, node.shape) for node in anchors] == [("aten.mm.default", (8, 48))]
