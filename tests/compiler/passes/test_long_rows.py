"""Rows that are reduced in steps give eager's answer. Pieces are made tiny, so that small tensors take every path."""

import math

import pytest
import torch
import torch.nn.functional as F

from compiler.passes import long_rows
from tests.plans import plan_of
from tests.support import check, random


@pytest.fixture(autouse=True)
def tiny_pieces(monkeypatch):
    sizes = {"LONG_ROW": 12, "_PIECE": 8, "_LONG_INTERLEAVED_ROW": 8, "_INTERLEAVED_PIECE": 8, "_LONG_RUN": 8}
    for name, size in sizes.items():
        monkeypatch.setattr(long_rows, name, size)


def check_split(function, make_inputs, device):
    compiled = check(function, make_inputs, device)
    assert "split_reduction" in compiled.executable.options


@pytest.mark.parametrize(("length", "is_split"), [(1 << 14, False), (151_936, True)])
def test_many_rows_of_a_softmax_are_split_only_if_the_cache_cannot_hold_them(monkeypatch, length, is_split):
    monkeypatch.undo()
    x = torch.empty(512, length, dtype=torch.float16)
    assert ("split_reduction" in plan_of(lambda x: x.softmax(1), [x]).options) == is_split
    assert "split_reduction" not in plan_of(lambda x: x.amax(1), [x]).options


def awkward_rows(length, dtype, device):
    """Ties everywhere, and rows with NaN, infinities and masked stretches."""
    x = random((7, length), dtype).round()
    x[1, [length // 2, length - 1]] = math.nan
    x[2, [3, 12]] = math.inf
    x[3] = -math.inf
    x[4, :-1] = -math.inf
    x[5] = x[5] * 1000 - 30_000
    return [x.to(device)]


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize(("length", "dtype"), [(16, torch.float32), (23, torch.float16)], ids=["even", "three steps"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.softmax(1), (x * 0.7).log_softmax(1)),
        lambda x: (*x.max(1), x.argmin(1), x[4:].t().argmax()),
        lambda x: (x.logsumexp(1), x.mean(1), x.std(1), x.norm(dim=1)),
    ],
    ids=["softmax", "extremes", "sums"],
)
def test_rows_match_eager(device, function, length, dtype, monkeypatch):
    monkeypatch.setattr(long_rows, "LONG_ROW", 6)
    monkeypatch.setattr(long_rows, "_PIECE", 4)
    check_split(function, lambda: awkward_rows(length, dtype, device), device)


def test_padding_never_wins_among_integers(device):
    def inputs():
        x = random((2, 21), torch.int64, device)
        return [x, torch.full_like(x, torch.iinfo(torch.int64).min)]

    check_split(lambda x, least: (x.sum(1), x.argmin(1), *least.max(1)), inputs, device)


NORMS = {
    "instance": lambda x, w: F.instance_norm(x, weight=w, bias=w),
    "running statistics": lambda x, w: F.instance_norm(x, w, w.abs(), use_input_stats=False) + x.mean((0, 2), True),
    "batch": lambda x, w: F.batch_norm(x, None, None, w, training=True),
    "group": lambda x, w: F.group_norm(x, 2, w, w),
    "layer": lambda x, w: F.layer_norm(x, x.shape[1:], x[0]),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("pixels", "is_last"), [((16,), False), ((3, 5, 5), True)], ids=["first", "last"])
def test_norms_of_a_large_mean_match_eager(device, name, pixels, is_last):
    def inputs():
        x = (random((2, *pixels, 4), torch.float32, device) + 100).movedim(-1, 1)
        return [x if is_last else x.contiguous(), random((4,), torch.float32, device)]

    check(NORMS[name], inputs, device)


def test_the_softmax_of_an_attention_stays_whole():
    inputs = [torch.randn(2, length, 16) for length in (1, 64, 64)]
    plan = plan_of(lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, inputs)
    assert [step.spec.kind for step in plan.steps] == ["attention"]
