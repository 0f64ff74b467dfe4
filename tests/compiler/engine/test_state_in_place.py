"""A scatter into one of the model's buffers touches only what it writes, and no check or timing touches that."""

import copy

import pytest
import torch
from torch import nn

import nbtune
from compiler.frontend import controller_of
from tests.models.support import executor_for


class Memory(nn.Module):
    """Each write adds to what was there, so one too many would show."""

    def __init__(self, ending=lambda old, memory: memory.square().sum(0)):
        super().__init__()
        self.register_buffer("memory", torch.randn(48, 8))
        self.linear, self.ending = nn.Linear(8, 8), ending

    def forward(self, x, rows):
        old = self.memory.clone()
        self.memory[rows] = self.memory[rows] + self.linear(x)
        return self.ending(old, self.memory)


def call(device, count=2):
    return torch.randn(count, 8, device=device), torch.randperm(48, device=device)[:count]


def compiled(model, device, count=2, **options):
    twin, version = copy.deepcopy(model), model.memory._version
    fast = nbtune.compile(model, call(device, count), strict=True, executor=executor_for(device), **options)
    assert torch.equal(model.memory, twin.memory) and model.memory._version == version
    return fast, twin, controller_of(fast).programs[0].executable


def assert_follows(fast, twin, device, count=2):
    for _ in range(3):
        given, version = call(device, count), fast.memory._version
        torch.testing.assert_close(fast(*given), twin(*given))
        torch.testing.assert_close(fast.memory, twin.memory)
        assert fast.memory._version > version
    assert not fast.report.calls["eager"] and fast.report.triton_kernels


@torch.no_grad()
@pytest.mark.parametrize(("freeze", "count"), [(False, 2), (True, 20)])
def test_a_buffer_is_updated_in_place(freeze, count, device):
    fast, twin, executable = compiled(Memory().eval().to(device), device, count, freeze=freeze)
    assert len(executable.overwritten) == 1
    assert all(step.overwrites or step.spec.outputs[0].numel < 48 * 8 for step in executable.plan.steps)
    assert_follows(fast, twin, device, count)
    executable.replay()
    assert controller_of(fast).check().right
    with controller_of(fast).trial_calls() as calls:
        calls.compiled()
    assert_follows(fast, twin, device, count)


@torch.no_grad()
def test_torchs_own_kernels_update_it_in_place_too():
    model = Memory().eval()
    twin, fast = copy.deepcopy(model), nbtune.compile(model, call("cpu"), strict=True)
    assert controller_of(fast).programs[0].executable.overwritten
    given = call("cpu")
    torch.testing.assert_close((fast(*given), model.memory), (twin(*given), twin.memory))


@torch.no_grad()
def test_a_buffer_that_is_replaced_between_calls_is_followed(device):
    model = Memory().eval().to(device)
    fast, twin, _ = compiled(model, device)
    for _ in range(4):
        old, kept, model.memory = model.memory, model.memory.clone(), twin.memory.clone()
        given = call(device)
        torch.testing.assert_close((fast(*given), model.memory), (twin(*given), twin.memory))
        assert torch.equal(old, kept)


@torch.no_grad()
@pytest.mark.parametrize(
    "ending", [lambda old, memory: old * memory, lambda old, memory: memory.clone(), lambda old, memory: memory]
)
def test_old_values_and_returned_ones_are_eagers(ending, device):
    model = Memory(ending).eval().to(device)
    fast, twin, _ = compiled(model, device)
    given = call(device)
    ours, theirs = fast(*given), twin(*given)
    assert_follows(fast, twin, device)
    torch.testing.assert_close(ours, theirs)


class Turning(Memory):
    def __init__(self, keeps_layout):
        super().__init__()
        self.memory, self.keeps_layout = torch.randn(48, 48), keeps_layout

    def forward(self, x, rows):
        turned = self.memory.T.index_put((rows,), self.linear(x).repeat(1, 6))
        self.memory.copy_(turned.T if self.keeps_layout else turned)
        return x + 1


@torch.no_grad()
@pytest.mark.parametrize("keeps_layout", [True, False])
def test_a_scatter_through_a_view_is_in_place_only_if_nothing_else_moves(keeps_layout, device):
    fast, twin, executable = compiled(Turning(keeps_layout).eval().to(device), device)
    assert_follows(fast, twin, device)
    assert bool(executable.overwritten) == keeps_layout


@torch.no_grad()
def test_it_can_be_turned_off(device):
    fast, twin, executable = compiled(Memory().eval().to(device), device, disable="state_in_place")
    assert not executable.overwritten
    assert_follows(fast, twin, device)
