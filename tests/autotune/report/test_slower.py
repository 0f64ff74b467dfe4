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


@pytest.mark.parametrize(("again_ms", "is_used"), [(20.0, True), (140.0, False)])
def test_a_loss_in_one_round_is_timed_again(monkeypatch, again_ms, is_used):
    rounds = iter([140.0, again_ms])
    monkeypatch.setattr("autotune.measure.speedup._CALL_MS", _CALL_MS)
    monkeypatch.setattr(
        timing,
        "time_calls",
        lambda *args, **kwargs: {"eager": timing.Timing((60.0,)), "compiled": timing.Timing((next(rounds),))},
    )
    report = nbtune.compile(nn.LayerNorm(8).eval(), torch.randn(4, 8)).report
    assert (report.mode != "eager") == is_used and report.speedup == (3 if is_used else None)


@torch.no_grad()
def test_a_frozen_model_that_reads_the_grad_mode_is_set_up_in_one_call(monkeypatch):
    def model(x):
        return x.sin() if torch.is_grad_enabled() else x.cos()

    fast, x = nbtune.compile(model, freeze=True, strict=True), torch.randn(4, 8)
    monkeypatch.setattr("autotune.search.tuning.Subject.compare", lambda *args: None)
    fast(x)
    monkeypatch.setattr("compiler.frontend.traced_call.TracedCall._guarded", None)
    torch.testing.assert_close(fast(x), x.cos())
    assert fast.report.calls == {"compiled": 2, "eager": 0}
