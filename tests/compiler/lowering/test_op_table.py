"""Every row of the op table against eager, in each dtype that takes another path through it."""

import os

import pytest
import torch

from compiler.lowering.ops.table import LOWERINGS
from tests.compiler.lowering.batch import accepted, check_cases
from tests.compiler.lowering.cases import FAMILIES, GEMMS, function_of, operands
from tests.plans import plan_of
from tests.support import DTYPES, FLOATS

EVERY_TARGET = os.environ.get("NBTUNE_TEST_TARGETS", "").split()
"""Set it to, say, "sm90 gfx942" to run every family in every dtype and build it for these. Slow."""

ELEMENTWISE = ("arithmetic", "logic", "math")
QUICK = {
    "arithmetic": (*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
    "logic": (*FLOATS, torch.int64, torch.int16, torch.uint8, torch.bool),
    "math": (*FLOATS, torch.int32),
    "moves": (torch.float16, torch.bool),
    "reductions": (torch.float32, torch.bfloat16, torch.int8, torch.bool),
    "windows": (torch.float32, torch.float16),
}
TARGETS = {
    ("arithmetic", torch.float16): "sm75",
    ("arithmetic", torch.uint8): "sm80",
    ("logic", torch.bfloat16): "sm75",
    ("logic", torch.bool): "sm90",
    ("math", torch.float32): "sm80",
    ("reductions", torch.bool): "sm90",
}
SLOW = {name: FLOATS if name == "windows" else DTYPES for name in FAMILIES}
RUNS = [
    pytest.param(name, dtype, target, id=f"{name}-{dtype}-{target}".replace("torch.", "").removesuffix("-None"))
    for name, dtypes in (SLOW if EVERY_TARGET else QUICK).items()
    for dtype in dtypes
    for target in EVERY_TARGET or [TARGETS.get((name, dtype))]
]


@pytest.mark.parametrize(("family", "dtype", "target"), RUNS)
def test_ops_match_eager(device, family, dtype, target):
    target = target if device == "cpu" else None
    check_cases(FAMILIES[family], lambda: operands(dtype, device), device, family in ELEMENTWISE, target=target)


@pytest.mark.parametrize("dtype", FLOATS[1:3], ids=str)
def test_gemms_match_eager(device, dtype):
    check_cases(GEMMS, lambda: operands(dtype, device), device)


def test_every_row_has_a_case():
    remaining, used = [case for cases in (*FAMILIES.values(), GEMMS) for case in cases], set()
    for dtype in (torch.float32, torch.int64):
        inputs = operands(dtype, "cpu")
        cases = accepted(remaining, inputs)
        plan = plan_of(lambda *tensors, cases=cases: [function_of(case)(*tensors) for case in cases], inputs)
        used |= {node.op for step in plan.steps if step.spec.kind != "aten" for node in step.spec.graph.nodes}
        remaining = [case for case in remaining if case not in cases]
    assert remaining == []
    compute_nothing = {"nbtune.restride", "nbtune.recall"}
    # These have tests of their own: one orders ties as only a GPU does, and the others need training or `precision`.
    apart = {"leaders", "max_pool2d_backward", "narrow.default", "scaled_mm.default", "unpack_int4.default"}
    assert set(LOWERINGS) - used == compute_nothing | {f"nbtune.{name}" for name in apart}
