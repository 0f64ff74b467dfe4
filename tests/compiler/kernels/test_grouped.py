"""The grouped GEMMs of a mixture of experts are right wherever the groups end."""

import pytest
import torch
import torch.nn.functional as F

from compiler.verify.domains import make_operands
from tests.compiler.kernels.gemms import run_with
from tests.support import Compiled, expected, problems

TILE = {"block_m": 16, "block_n": 32, "block_k": 32, "warps": 2, "stages": 2, "split": 1}
ENDS = {
    "uneven": [1, 18, 50, 51, 70],
    "empty groups": [0, 0, 33, 33, 70],
    "all in the first": [70, 70, 70, 70, 70],
    "the most tiles": [17, 34, 51, 68, 70],
    "one group": [70],
    "one row": [0, 1, 1],
}


def experts(x, w, ends, scale):
    return F.silu(torch._grouped_mm(x, w.mT, ends)) * scale


def operands(ends, device, rows=None, depth=40):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("torch has no grouped GEMM for this GPU")
    torch.manual_seed(0)
    rows = rows or ends[-1]
    x, w, scale = (torch.randn(shape).bfloat16() for shape in ((rows, depth), (len(ends), 24, depth), (rows, 1)))
    return [each.to(device) for each in (x, w, torch.tensor(ends, dtype=torch.int32), scale)]


@pytest.mark.parametrize("name", ENDS)
def test_groups_of_any_size(name, device):
    inputs = operands(ENDS[name], device)
    ours, _ = run_with(experts, inputs, "pointers", **TILE)
    assert not problems([ours], *expected(experts, inputs))


@pytest.mark.parametrize(("variant", "knobs"), [("pointers", TILE | {"split": 2}), ("library", {})])
def test_split_k_and_the_library(variant, knobs, device):
    inputs = operands(ENDS["empty groups"], device, depth=128)
    if variant == "library" and device == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("torch has no such kernel for this GPU")
    ours, _ = run_with(experts, inputs, variant, **knobs)
    assert not problems([ours], *expected(experts, inputs))


def test_rows_past_the_last_group_change_no_others(device):
    inputs = operands([5, 20], device, rows=40)
    ours, _ = run_with(experts, inputs, "pointers", **TILE)
    eager, reference = expected(experts, inputs)
    assert not problems([ours[:20]], [eager[0][:20]], [reference[0][:20]])


def test_one_kernel_serves_any_later_groups(device):
    compiled = Compiled(experts, operands(ENDS["uneven"], device), device)
    compiled.assert_generated()
    inputs = operands(ENDS["empty groups"], device)
    assert not problems(compiled(*inputs), *expected(experts, inputs))
    [spec] = [step.spec for step in compiled.executable.plan.steps]
    made_up = dict(zip(spec.graph.inputs, make_operands(spec, torch.Generator(device)), strict=True))
    assert made_up[spec.anchors[0].args["offs"]].tolist() == [14, 28, 42, 56, 70]
