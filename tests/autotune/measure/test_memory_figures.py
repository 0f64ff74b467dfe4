import pytest
import torch
from torch import nn

import nbtune
from autotune.measure.memory import peak_bytes

SIZE = 64 * 64 * 4


def chain(x):
    return x.t().sin().cos().exp().add_(1)


def test_eagers_peak_counts_what_lives_at_once_and_no_view_or_input(device):
    x = torch.ones(64, 64, device=device)
    assert peak_bytes(lambda: chain(x), x.device) == 2 * SIZE
    assert peak_bytes(lambda: [x.sin() for _ in range(5)], x.device) == 5 * SIZE


def test_a_fused_chain_needs_only_its_argument_and_its_result(device):
    report = nbtune.compile(chain, torch.ones(64, 64, device=device), strict=True).report
    copied_out = SIZE if device == "cuda" else 0
    scalar = 12 if device == "cpu" else 0  # ATen makes a tensor of the 1, and casts it.
    assert (report.eager_bytes, report.compiled_bytes) == (2 * SIZE, 2 * SIZE + copied_out + scalar)


def branching(x):
    return x.sin() if x.sum() > 0 else x.cos()


@pytest.mark.parametrize("kind", ["layers", "graph break"])
def test_the_card_a_profile_and_a_comparison_agree(device, kind, monkeypatch):
    monkeypatch.setattr("autotune.measure.speedup.Comparison.is_loss", lambda *_: False)
    monkeypatch.setattr("autotune.comparing.measuring._TIMING_SECONDS", 0.02)
    layers = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.LayerNorm(512), nn.Linear(512, 64)).eval().to(device)
    model, x = layers if kind == "layers" else branching, torch.rand(64, 64, device=device)
    fast = nbtune.compile(model, x)
    profile, rows = nbtune.profile(fast, x), nbtune.compare(model, x, ["nbtune"])
    assert fast.report.eager_bytes == profile.eager.peak_bytes == rows["eager"].peak_bytes >= SIZE
    assert fast.report.compiled_bytes == profile.peak_bytes == rows["nbtune"].peak_bytes >= SIZE


@pytest.mark.gpu
def test_the_users_peak_statistics_stay():
    torch.empty(1 << 26, device="cuda")
    peak = torch.cuda.max_memory_allocated()
    nbtune.compile(chain, torch.ones(64, 64, device="cuda"), strict=True)
    assert torch.cuda.max_memory_allocated() >= peak
