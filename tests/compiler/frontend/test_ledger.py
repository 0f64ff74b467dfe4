"""Every call is counted, and every eager call and compilation has its reason."""

import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from compiler.frontend.dynamo import capture
from compiler.frontend.ledger import Ledger
from compiler.support.lock import compile_lock
from tests.compiler.frontend.support import prepared

pytestmark = pytest.mark.usefixtures("without_gradients")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.scale, self.text = nn.ReLU(), 1, "a"

    def forward(self, x, power=1):
        return self.act(x) * self.scale * len(self.text) * power


def reasons(controller, kind):
    return [event.reason for event in controller.ledger.events if event.kind == kind]


def test_calls_are_counted_and_trials_are_not(device, freeze):
    x = torch.randn(4, device=device)
    fast, controller = prepared(Scaled().eval(), x, freeze=freeze)
    with controller.trial_calls() as calls:
        calls.compiled(), calls.eager()
    assert controller.ledger.calls == {"compiled": 0, "eager": 0}
    for _ in range(3):
        fast(x)
    fast(x.double()), fast(x.half())
    torch.vmap(fast)(x[None])
    assert controller.ledger.calls == {"compiled": 3, "eager": 3}
    example, new, observed = controller.ledger.events
    assert (example.kind, example.inputs, example.count) == ("compiled", "4 float32", 1) and example.seconds > 0
    assert (new.count, new.inputs) == (2, "4 float16") and "compile_after=2" in new.reason
    assert "vmap" in observed.reason


def test_a_change_to_the_model_is_named(device, freeze, monkeypatch):
    model, x = Scaled().eval(), torch.randn(4, device=device)
    fast, controller = prepared(model, x, freeze=freeze)
    for change in (
        lambda: None,
        lambda: setattr(model, "scale", 2),
        lambda: setattr(model, "text", "b" * 9000),
        lambda: monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.abs()),
        lambda: model.act.register_forward_hook(lambda module, args, output: output + 1),
    ):
        change()
        assert_close(fast(x), model(x))
    assert reasons(controller, "compiled")[1:] == [
        "`model.scale` changed from 1 to 2.",
        "`model.text` changed from 'a' to a str of length 9000.",
        "`ReLU.forward` was patched or replaced.",
        "A hook was added to `model.act`.",
    ]
    assert controller.ledger.calls == {"compiled": 5, "eager": 0}


def test_a_new_kind_is_told_from_the_nearest(device):
    x = torch.randn(2, 3, 4, 5, device=device)
    fast, controller = prepared(Scaled().eval(), x, 1, compile_after=0)
    fast(x, 2), fast(x.to(memory_format=torch.channels_last), 1), fast(x.half(), 2)
    with torch.autocast(x.device.type, torch.bfloat16):
        fast(x, 1)
    assert reasons(controller, "compiled")[1:] == [
        "`power` changed from 1 to 2.",
        "The layout of `x` changed from contiguous to channels_last.",
        "The dtype of `x` changed from float32 to float16.",
        "Autocast changed from off to bfloat16.",
    ]
    assert len({plan.inputs for plan in controller.plans}) == 5


def test_calls_that_dynamo_leaves_to_python_are_eager(monkeypatch):
    model, x = Scaled().eval(), torch.randn(4)
    fast, controller = prepared(model, x)
    model.scale = 2
    with compile_lock:
        thread = threading.Thread(target=torch.no_grad()(fast), args=(x,))
        thread.start(), thread.join()
    fast(x)
    monkeypatch.setattr(capture, "MAX_VERSIONS", 1)
    for model.scale in (3, 4):
        assert_close(fast(x), model(x))
    assert controller.ledger.calls == {"compiled": 1, "eager": 3}
    busy, changing = reasons(controller, "eager")
    assert "Another thread" in busy and "keeps changing" in changing and "`model.scale`" in changing
    controller.prefer_eager("It is slower.")
    fast(x)
    assert reasons(controller, "eager")[-1] == "It is slower."


def test_a_call_with_graph_breaks_counts_once():
    def branching(x):
        return x.sin() if x.sum() > 0 else x.cos()

    x = torch.rand(4)
    fast, controller = prepared(branching, x)
    fast(x), fast(-x)
    assert controller.ledger.calls == {"compiled": 2, "eager": 0} and len(reasons(controller, "compiled")) == 2
    fast, controller = prepared(lambda x: x.tolist(), x.bool())
    fast(x.bool())
    assert controller.ledger.calls == {"compiled": 0, "eager": 1}


def test_the_ledger_is_bounded_and_loses_no_count():
    ledger = Ledger()
    for number in range(2000):
        ledger.eager(f"reason {number}", "")
        ledger.compiled(f"cause {number}", "", 1.0)
    compiled = [event for event in ledger.events if event.kind == "compiled"]
    assert len(ledger.events) < 400 and ledger.calls["eager"] == sum(event.count for event in compiled) == 2000
    assert (compiled[0].reason, compiled[-1].reason) == ("cause 0", "cause 1999")
