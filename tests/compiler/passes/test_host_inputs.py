"""An argument on the CPU that is only sent to the GPU does not cost the CUDA graph."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import nbtune
from compiler.frontend import controller_of
from compiler.passes.host_inputs import with_arguments_on
from tests.plans import default_plan
from tests.support import capture


def sends(x, step, scale):
    return (x + step[None].float().to(x.device)) * scale


def keeps(x, step, scale):
    return x + (step + 1).to(x.device), scale.double()


@pytest.mark.parametrize(("function", "devices"), [(sends, ["meta"] * 3), (keeps, ["meta", "cpu", "cpu"])])
def test_only_what_no_op_needs_on_the_cpu_is_moved(function, devices):
    with FakeTensorMode():
        inputs = [torch.empty(4, device="meta"), torch.empty((), dtype=torch.long), torch.empty(())]
    graph = with_arguments_on("meta", capture(function, inputs).graph)
    assert [node.type.device for node in graph.inputs] == devices
    plan = default_plan(graph, "meta")
    assert any(step.unsupported for step in plan.steps) == ("cpu" in devices)


@pytest.mark.gpu
@pytest.mark.parametrize("disable", [(), "cuda_graph"])
def test_each_call_takes_the_new_values(disable):
    x = torch.randn(8, device="cuda")
    fast = nbtune.compile(sends, (x, torch.tensor(1), torch.tensor(2.0)), strict=True, disable=disable)
    for step in range(3):
        inputs = x, torch.tensor(step), torch.tensor(step + 0.5)
        torch.testing.assert_close(fast(*inputs), sends(*inputs))
    assert not fast.report.fallbacks and controller_of(fast).programs[0].executable.uses_graph == (not disable)
