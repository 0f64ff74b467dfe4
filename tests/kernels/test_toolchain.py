"""Faults of Triton and ptxas that the generated kernels must stay clear of. None of this needs a GPU."""

import torch
import torch.nn.functional as F

from compiler import kernels
from compiler.build.triton_private import compile_request
from compiler.candidate import Candidate
from compiler.device import TARGETS
from compiler.fusion.planner import make_plan
from tests.support import capture

HOPPER = TARGETS["sm90"]


def built(function, inputs, candidate):
    plan = make_plan(capture(function, inputs).graph, "cpu", frozenset(), False, frozenset())
    [spec] = [step.spec for step in plan.steps if step.spec.kind == "convolution"]
    assert kernels.objection(spec, candidate, HOPPER) is None
    [source] = kernels.sources(spec, candidate, HOPPER)
    return compile_request(source.request("sm90"))


def test_no_packed_index_sum_reaches_the_gpu():
    knobs = {"block_m": 16, "block_n": 16, "block_k": 64, "warps": 2, "stages": 2, "split": 1, "early_loads": 1}
    binary = built(F.conv2d, [torch.randn(2, 4, 5, 6), torch.randn(8, 4, 3, 3)], Candidate.of("pointers", **knobs))
    assert "FFMA" in binary.asm["sass"]
    assert "VIADD.16x2" not in binary.asm["sass"]


def test_patches_reach_the_matrix_units_straight_from_shared_memory():
    knobs = {"block_m": 128, "block_n": 128, "block_k": 64, "warps": 8, "stages": 3, "resident": 0, "early_loads": 0}
    inputs = [torch.randn(shape).half() for shape in ((2, 64, 16, 16), (128, 64, 3, 3))]
    code = built(lambda x, w: F.conv2d(x, w, padding=1), inputs, Candidate.of("patches", **knobs)).asm["ttgir"]
    assert "warp_group_dot" in code
    assert "local_load" not in code
