"""Models whose weights a library moves. Without a GPU, a move is to new memory on the CPU."""

import gc
import weakref

import pytest
import torch
from accelerate import Accelerator, cpu_offload, dispatch_model
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from diffusers.hooks import apply_group_offloading
from torch import nn
from torch.testing import assert_close

import nbtune
from tests.models.support import executor_for
from tests.pipelines.test_jobs import block

pytestmark = pytest.mark.usefixtures("without_gradients")


class Moving(ModelHook):
    """Like accelerate's, it brings the weights in at a run's first call."""

    has_moved = False

    def pre_forward(self, module, *args, **kwargs):
        if not self.has_moved:
            move(module)
        self.has_moved = True
        return args, kwargs


def move(module):
    for each in module.parameters():
        each.data = each.data.clone()


class Holder:
    def __init__(self, net):
        self.net = net

    def __call__(self, x):
        return self.net(x)


@pytest.mark.parametrize("order", ["hook first", "compiled first", "a job"])
def test_a_hook_that_is_put_back_after_each_run_stays_outside_the_graph(order, device, freeze, launches):
    net, x = block().to(device), torch.randn(2, 8, device=device)
    wanted = net(x)
    if order == "hook first":
        add_hook_to_module(net, Moving())
    fast = nbtune.compile(
        Holder(net) if order == "a job" else net, strict=True, freeze=freeze, executor=executor_for(device)
    )
    hooked = net if order == "a job" else fast
    for _ in range(3):
        add_hook_to_module(remove_hook_from_module(hooked), Moving())
        for _ in range(6):
            assert_close(fast(x), wanted)
        storage = weakref.ref(net[0].weight.untyped_storage())
        move(net)
        gc.collect()
        assert storage() is None
    assert fast.report.calls == {"compiled": 18, "eager": 0} and not fast.report.fallbacks and all(launches)
    assert [event.kind for event in fast.report.events] == ["compiled"]


OFFLOADS = {
    "accelerate": lambda net, folder: cpu_offload(net, "cpu"),
    "accelerate with a device_map": lambda net, folder: dispatch_model(
        net, {"0": "cpu", "1": "disk"}, offload_dir=folder
    ),
    "diffusers": lambda net, folder: apply_group_offloading(net, torch.device("cpu"), offload_type="leaf_level"),
}


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("name", OFFLOADS)
def test_a_model_whose_layers_are_offloaded_runs_eagerly_and_says_why(name, is_later, tmp_path):
    net, x = nn.Sequential(block(), block()).eval(), torch.randn(2, 8)
    wanted = net(x)
    fast = nbtune.compile(net, x, strict=True) if is_later else None
    OFFLOADS[name](fast or net, tmp_path)
    fast = fast or nbtune.compile(net, x, strict=True)
    assert_close([fast(x), fast(x)], [wanted] * 2)
    assert fast.report.calls == {"compiled": 0, "eager": 2}
    assert f"because {name.split()[0]} moves its layers" in fast.report.notes[-1]


def test_accelerate_prepares_a_compiled_model_and_refuses_us_as_its_backend(launches):
    with pytest.raises(ValueError, match="NBTUNE"):
        Accelerator(dynamo_backend="nbtune")
    accelerator, net, x = Accelerator(cpu=True), block(), torch.randn(2, 8)
    fast = accelerator.prepare(nbtune.compile(net, strict=True, executor="interpreter"))
    assert_close(fast(x), net(x))
    assert fast.report.calls == {"compiled": 1, "eager": 0} and all(launches)
