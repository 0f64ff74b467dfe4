"""A plan that measures slower than eager is not used, and the report says so."""

import pytest
import torch
from torch import nn

import nbtune
from autotune.measure import timing
from autotune.measure.speedup import _CALL_MS


@pytest.mark.parametrize(
    ("compiled_ms", "strict", "is_used"), [(30.0, False, False), (30.0, True, True), (0.06, False, True)]
)
def test_a_slower_plan(monkeypatch, device, compiled_ms, strict, is_used):
    times = {"eager": timing.Timing((compiled_ms / 2,) * 7), "compiled": timing.Timing((compiled_ms,) * 7)}
    monkeypatch.setattr("autotune.measure.speedup._CALL_MS", _CALL_MS)
    monkeypatch.setattr(timing, "time_calls", lambda *args, **kwargs: times)
    model, x = nn.LayerNorm(8).eval().to(device), torch.randn(4, 8, device=device)
    fast = nbtune.compile(model, x, strict=strict)
    report = fast.report
    assert (report.mode != "eager") == is_used and report.speedup is None and report.to_dict()["slowdown"] == 2
    assert "2.00x slower" in report.headline and "slower" in report._repr_html_()
    torch.testing.assert_close(fast(x), model(x))
