"""The defaults race their rivals, once for each plan and machine."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from compiler.engine import racing
from compiler.engine.settings import RaceAllowance
from compiler.kernels.candidate import Candidate
from compiler.runtime.launch import Kernel
from tests.models.support import executor_for

LIBRARY = Candidate("library")


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """Every kernel races, on a clock by which the library is fastest. Holds the candidates that were timed."""
    candidates = []

    def time_of(kernel):
        candidates.append(kernel.candidate)
        return 1.0 if kernel.candidate == LIBRARY else 2.0

    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(racing, "can_time", lambda machine: True)
    monkeypatch.setattr(racing, "_LEAST_STAKE_US", 0)
    monkeypatch.setattr(racing.KernelClock, "for_operands", lambda self, spec, operands: time_of)
    return candidates


def variant_chosen(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU()).eval().to(device).half()
    x = torch.randn(32, 64, device=device).half()
    with torch.no_grad():
        fast = nbtune.compile(model, x, strict=True, freeze=True, executor=executor_for(device))
        assert_close(fast(x), model(x), atol=2e-3, rtol=2e-3)
    assert fast.report.triton_kernels and not fast.report.fallbacks
    return fast.report.kernels[0].variant


def test_the_fastest_wins_and_a_later_compilation_times_nothing(timed, device):
    assert variant_chosen(device) == "library" and len(set(timed)) > 1
    timed.clear()
    assert variant_chosen(device) == "library" and not timed


def test_a_fast_rival_that_is_wrong_does_not_win(timed, device, monkeypatch):
    call = Kernel.__call__

    def skewed(kernel, *args):
        return [each.add_(kernel.candidate == LIBRARY) for each in call(kernel, *args)]

    monkeypatch.setattr(Kernel, "__call__", skewed)
    assert variant_chosen(device) != "library" and LIBRARY in timed


def test_deterministic_picks_depend_on_no_timing_present_or_past(timed, device):
    assert variant_chosen(device) == "library"
    timed.clear()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert variant_chosen(device) != "library" and not timed
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_allowance_is_three_seconds_or_a_share_of_the_rest(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("compiler.engine.settings.time.monotonic", lambda: now[0])
    allowance = RaceAllowance()
    with allowance.spending() as seconds:
        assert 2 < seconds <= 3
        now[0] += 3
    with allowance.spending() as seconds:
        assert seconds == 0
    now[0] += 30
    with allowance.spending() as seconds:
        assert 3 < seconds <= 0.3 * 30 - 3


@pytest.mark.gpu
def test_a_real_race_leaves_the_answer_right(monkeypatch, tmp_path):
    monkeypatch.setenv("NBTUNE_CACHE_DIR", str(tmp_path))
    model = nn.Sequential(nn.Linear(2048, 2048), nn.GELU(), nn.LayerNorm(2048)).eval().cuda().half()
    x = torch.randn(4096, 2048, device="cuda").half()
    with torch.no_grad():
        fast = nbtune.compile(model, x, strict=True)
        assert_close(fast(x), model(x), atol=2e-2, rtol=2e-2)
    assert fast.report.phase_seconds["race"] > 0 and fast.report.triton_kernels
