"""Adapters, new weights and conversions never give a stale answer, and new values alone compile nothing."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import nbtune
from compiler.engine.program import Program
from tests.models.support import assert_right, executor_for


@pytest.fixture
def programs(monkeypatch):
    made, make = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda self, *args: (made.append(self), make(self, *args))[1])
    return made


def network(device):
    layers = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 16)
    return nn.Sequential(*layers).eval().to(device)


def lora():
    return LoraConfig(r=4, target_modules=["0", "4"], init_lora_weights=False)


class Subject:
    def __init__(self, model, device, freeze):
        self.model, self.x, self._freeze = model, torch.randn(2, 8, 4, 4, device=device), freeze
        options = {"freeze": freeze, "executor": executor_for(device), "compile_after": 0}
        self.fast = nbtune.compile(model, self.x, strict=True, **options)
        self._last = model(self.x)

    def check(self, differs=True):
        if self._freeze:
            self.fast.refresh()
        assert_right(self.fast, self.model, self.x)
        now = self.model(self.x)
        assert differs != torch.allclose(now.float(), self._last.float(), atol=1e-4)
        assert self.fast.report.triton_kernels and not self.fast.report.fallbacks
        self._last = now


@torch.no_grad()
def test_an_adapter_is_loaded_merged_swapped_and_removed(device, freeze):
    subject = Subject(network(device), device, freeze)
    tuned = get_peft_model(subject.model, lora()).eval()
    subject.check()
    tuned.merge_adapter()
    subject.check(differs=False)
    tuned.unmerge_adapter()
    tuned.add_adapter("other", lora())
    tuned.eval().set_adapter("other")
    subject.check()
    with tuned.disable_adapter():
        subject.check()
    tuned.merge_and_unload()
    subject.check()


@torch.no_grad()
def test_a_frozen_model_needs_no_refresh_after_its_own_methods(device, programs):
    model, x = network(device), torch.randn(2, 8, 4, 4, device=device)
    fast = nbtune.compile(model, x, strict=True, freeze=True, executor=executor_for(device))
    fast.load_state_dict(network(device).state_dict())
    assert_right(fast, model, x)
    fast.bfloat16().cpu().to(device, torch.float32)
    assert_right(fast, model, x)
    assert len(programs) == 1


@torch.no_grad()
def test_new_values_in_the_same_shapes_compile_nothing(device, freeze, programs):
    subject = Subject(get_peft_model(network(device), lora()).eval(), device, freeze)
    for assign in (False, True):
        subject.fast.load_state_dict(get_peft_model(network(device), lora()).state_dict(), assign=assign)
        subject.check()
    assert len(programs) == 1


@torch.no_grad()
def test_conversions(device, freeze):
    subject = Subject(network(device), device, freeze)
    subject.fast.to(memory_format=torch.channels_last)
    subject.check(differs=False)
    subject.fast.half()
    subject.x = subject.x.half()
    subject.fast[4].bias.add_(1)
    subject.check()
    subject.fast.float()
    subject.x = subject.x.float()
    subject.fast[4].bias.add_(1)
    subject.check()
