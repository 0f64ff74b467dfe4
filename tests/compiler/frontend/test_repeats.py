"""A graph that repeats itself is lowered from one trace of each distinct call, to the same ops as it is whole."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import nbtune
from compiler.capture import aten_tracing, repeats
from compiler.capture.fx_import import import_fx
from compiler.ir.serialization import graph_to_json

pytestmark = pytest.mark.usefixtures("without_gradients")


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.norm, self.wide, self.act = nn.LayerNorm(8), nn.Linear(8, 16), act

    def forward(self, x):
        return x + self.act(*self.wide(self.norm(x)).chunk(2, -1))


def described(lowered):
    captured = import_fx(lowered.graph, ())
    origins, constants = [node.origin for node in captured.graph.nodes], [each.tolist() for each in captured.constants]
    return graph_to_json(captured.graph), origins, constants, captured.results, captured.mutations


@pytest.fixture
def traces(monkeypatch):
    """For each graph that was lowered by copying, how many traces that took. Each is compared with the whole's."""
    counts = []

    def compare(graph, tensors, trace):
        seen = []
        copied = repeats.lower_repeats(graph, tensors, lambda *given: seen.append(None) or trace(*given))
        if copied:
            counts.append(len(seen))
            assert described(copied) == described(trace(graph, [each.clone() for each in tensors]))
        return copied

    monkeypatch.setattr(aten_tracing, "lower_repeats", compare)
    return counts


def check(model, x):
    fast = nbtune.compile(model, strict=True)
    assert_close(fast(x), model(x))
    assert fast.report.calls == {"compiled": 1, "eager": 0}


def stack(*acts):
    return nn.Sequential(*(Block(act) for act in acts * (6 // len(acts)))).eval()


@pytest.mark.parametrize(
    "acts",
    [
        [lambda a, b: a * functional.gelu(b)],
        [lambda a, b: a * a, lambda a, b: a * a.sin()],
        [lambda a, b: (a > b) * 2, lambda a, b: (a > b) * 2.0],
        [lambda a, b: a.unfold(-1, 1, 1).sum(-1), lambda a, b: b.unfold(-1, 1, 1).sum(-1)],
        [lambda a, b: a * torch.tensor([0.5] * 8, device=a.device), lambda a, b: a * torch.tensor(2.0)],
        [lambda a, b: functional.scaled_dot_product_attention(a, b, b) * a.max(-1, keepdim=True)[0]],
    ],
    ids=["gate", "one operand twice", "types of numbers", "offsets", "constants", "several results"],
)
def test_like_layers_are_lowered_by_one_trace(traces, device, acts):
    check(stack(*acts).to(device), torch.randn(2, 4, 8, device=device))
    assert traces == [1]


def test_a_call_that_dynamo_saw_with_other_metadata_is_traced_by_itself(traces, device):
    model, held = stack(torch.mul).to(device), torch.randn(4, 4, 8, device=device)[1:]
    check(lambda x: model(x + held[1:]), torch.randn(2, 4, 8, device=device))
    assert traces[0] > 1


@pytest.mark.parametrize(
    "act",
    [
        lambda a, b: (a + 1).mul_(b),
        lambda a, b: functional.batch_norm(a, mean := b[0, :, 0] + 0, mean + 1, training=True) + mean.sum(),
        torch.autocast("cpu", enabled=False)(lambda a, b: a * b),
    ],
    ids=["write", "hidden write", "mode"],
)
def test_calls_that_change_something_are_traced_together(traces, act):
    check(stack(act), torch.randn(2, 4, 8))
    assert not traces


def test_a_call_that_needs_a_constants_value_gets_it(traces):

    check(stack(lambda a, b: a * torch.full(b.shape, torch.tensor(2.0))), torch.randn(2, 4, 8))


def test_a_view_of_an_input_is_still_one(traces):
    model, x = stack(torch.mul), torch.randn(2, 4, 8)
    _, view = nbtune.compile(lambda x: (model(x), x[1]), strict=True)(x)
    assert view.data_ptr() == x[1].data_ptr() and not traces


def test_inductors_freezing_changes_nothing(traces):
    from torch._inductor import config  # noqa: TID251

    with config.patch(freezing=True):  # To undo its change, monkeypatch would delete the setting.
        check(stack(torch.mul), torch.randn(2, 4, 8))
    assert traces == [1]
