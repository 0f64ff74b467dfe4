"""A rotary embedding moves no more bytes than it must."""

import pytest
import torch
import torch.nn.functional as F

from compiler.fusion import groups
from tests.plans import plan_of
from tests.support import check, random


def rotated(positions, frequencies, *heads):
    """As transformers writes it, with the angles transposed."""
    angles = (frequencies[None, :, None] @ positions[:, None]).transpose(1, 2)
    angles = torch.cat([angles, angles], -1)
    cos, sin = angles.cos().half(), angles.sin().half()

    def rotate(x):
        x = F.layer_norm(x, x.shape[-1:]).transpose(1, 2)
        half = x.size(-1) // 2
        return x * cos[:, None] + torch.cat([-x[..., half:], x[..., :half]], -1) * sin[:, None]

    return [rotate(x) for x in heads]


def inputs(length, device="cpu"):
    heads = [random((1, length, 8, 128), torch.float16, device) for _ in range(4)]
    return [random((1, length), torch.float32, device), random(64, torch.float32, device), *heads]


@pytest.fixture(scope="module")
def specs():
    return [step.spec for step in plan_of(rotated, inputs(1024)).call_steps]


def test_the_sines_are_stored_once_in_the_order_that_they_are_read(specs):
    tables = [node.type for spec in specs if "neg" in spec.label for node in spec.graph.inputs]
    tables = [each for each in tables if each.numel == 1024 * 128]
    assert len(tables) == 8 and {each.strides[-1] for each in tables} == {1}


def test_each_norm_before_it_stores_one_tensor(specs):
    assert sum(len(spec.outputs) for spec in specs if "layer_norm" in spec.label) == 4


def test_it_gives_eagers_answer(device, monkeypatch):
    monkeypatch.setattr(groups, "_MANY_ELEMENTS", 1)
    check(rotated, lambda: inputs(5, device), device)
