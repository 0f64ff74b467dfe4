"""A new shape is never an error, and the user is told what became of it."""

import torch
from torch import nn

import nbtune
from autotune.report import progress
from tests.models.support import assert_right, executor_for


@torch.no_grad()
def test_shapes_are_compiled_in_view_up_to_the_limit_and_listed(device, launches):
    model, phases = nn.Sequential(nn.LayerNorm(32), nn.GELU()).eval().to(device), []
    fast = nbtune.compile(model, strict=True, freeze=True, executor=executor_for(device), max_plans=2)
    inputs = [torch.randn(length, 32, device=device) for length in range(1, 202)]
    with progress.listening(lambda event: phases.append(event.phase)):
        fast(inputs[0])
        assert "capture" in phases
        phases.clear()
        launches.clear()
        for x in inputs[1:]:
            assert torch.equal(fast(x), model(x))
        assert (phases, launches) == ([], [])
        for x in inputs[1:3] * 2:
            fast(x)
        assert phases.count("capture") == 1
    assert_right(fast, model, inputs[1])
    report = fast.report.to_dict()
    assert [(plan["inputs"], plan["triton_kernels"]) for plan in report["plans"]] == [
        ("1x32 float32", 1),
        ("2x32 float32", 1),
    ]
    assert any("max_plans" in note for note in report["notes"])
    assert "2x32 float32: 1 generated" in repr(fast.report) and "2x32 float32" in fast.report._repr_html_()


@torch.no_grad()
def test_what_only_a_later_shape_leaves_in_aten_is_reported():
    fast = nbtune.compile(lambda x: x.det() if x.dim() == 2 else x.sin(), torch.ones(3), strict=True, compile_after=0)
    assert not fast.report.fallbacks
    assert fast(torch.eye(3)) == 1
    assert [fallback.kind for fallback in fast.report.fallbacks] == ["unsupported"]
