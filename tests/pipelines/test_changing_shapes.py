"""Sizes and floats that vary are traced once, give eager's answers, and the user is told what became of each call."""

import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtune
from autotune.report import progress
from compiler.engine.background import background
from compiler.engine.bucket_jobs import BucketJob
from compiler.frontend import controller_of
from compiler.frontend.dynamo import growth_private
from compiler.frontend.dynamo.capture import DynamoCapture
from compiler.support.errors import UsageError
from tests.models.support import assert_right, executor_for


class Pooled(nn.Module):
    """Every line mixes values along the length."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.scale = nn.Embedding(20, 16), nn.Linear(16, 16), 1.0

    def forward(self, ids):
        x = self.embed(ids)
        x = F.scaled_dot_product_attention(*[self.mix(x)[:, None]] * 3)[:, 0] * self.scale
        return x.flip(1), x.mean(1) + x[:, -1]


@pytest.fixture
def ids(device):
    with torch.no_grad():
        yield lambda batch, length: torch.randint(20, (batch, length), device=device)


def assert_as_eager(fast, model, *args, **kwargs):
    torch.testing.assert_close(fast(*args, **kwargs), model(*args, **kwargs))


def settle(fast, *calls):
    """Makes the calls until the background has built what they ask for."""
    for _ in range(4):
        for call in calls:
            fast(call)
        background.wait()


def compiled_calls(fast, model, *calls):
    before = fast.report.calls["compiled"]
    for call in calls:
        assert_as_eager(fast, model, call)
    return fast.report.calls["compiled"] - before


@pytest.mark.parametrize("freeze", [False, True], ids=["guarded", "frozen"])
def test_a_stream_of_sizes_is_traced_once_and_then_runs_compiled(device, ids, traces, freeze):
    model, draw = Pooled().eval().to(device), random.Random(0)
    fast = nbtune.compile(model, ids(1, 5), strict=True, freeze=freeze)
    traces.clear()
    requests = [ids(1, 9), ids(1, 6), ids(1, 7), *(ids(draw.choice([1, 2, 7]), draw.randint(1, 40)) for _ in range(30))]
    compiled_calls(fast, model, *requests)
    settle(fast, *requests)
    assert compiled_calls(fast, model, *requests, ids(3, 11)) == len(requests) + 1
    assert len(traces) == 1
    assert any("background" in event.reason for event in fast.report.events)
    assert sum(event.count for event in fast.report.events if event.kind == "eager") == fast.report.calls["eager"]
    assert any(plan.inputs.startswith("up to ") for plan in fast.report.plans)
    assert not fast.report.fallbacks


def test_buckets_run_generated_kernels_and_follow_new_weights(device, ids, launches):
    model = Pooled().eval().to(device)
    fast = nbtune.compile(model, ids(2, 5), strict=True, freeze=True, executor=executor_for(device), compile_after=0)
    assert_right(fast, model, ids(2, 13))
    model.mix.weight.mul_(2)
    launches.clear()
    assert compiled_calls(fast, model, ids(2, 11), ids(3, 40), ids(2, 13)) == 3
    assert launches
    model.scale = 3.0
    assert compiled_calls(fast, model, ids(2, 11), ids(3, 40)) == 2


def test_calls_go_on_while_a_plan_is_built(device, ids, monkeypatch):
    model, may_finish, build = Pooled().eval().to(device), threading.Event(), BucketJob.__call__
    monkeypatch.setattr(BucketJob, "__call__", lambda job: may_finish.wait(60) and build(job))
    fast = nbtune.compile(model, ids(2, 5), strict=True)
    assert compiled_calls(fast, model, ids(2, 6), ids(2, 7), ids(2, 8)) == 1
    assert compiled_calls(fast, model, *(ids(2, length) for length in range(50, 60))) == 0
    assert compiled_calls(fast, model, ids(2, 3)) == 1
    may_finish.set()
    background.wait()
    assert compiled_calls(fast, model, ids(2, 59)) == 1


def test_up_to_makes_every_size_ready(device, ids, traces):
    model, phases = Pooled().eval().to(device), []
    fast = nbtune.compile(model, ids(2, 8), up_to=ids(4, 30), strict=True, freeze=True)
    traces.clear()
    with progress.listening(lambda event: phases.append(event.phase)):
        calls = [ids(batch, length) for batch in (1, 3, 4) for length in (1, 2, 8, 17, 30)]
        assert compiled_calls(fast, model, *calls) == len(calls)
    assert (traces, phases, fast.report.calls["eager"]) == ([], [], 0)
    assert_as_eager(fast, model, ids(5, 31))


def test_up_to_covers_a_way_that_only_sizes_of_1_take(device):
    def function(x):
        return x.cumsum(1) if x.size(1) > 1 else x * 2

    fast = nbtune.compile(
        function, torch.randn(2, 4, device=device), up_to=torch.randn(2, 9, device=device), strict=True
    )
    assert compiled_calls(fast, function, *(torch.randn(size, device=device) for size in [(2, 1), (1, 5), (2, 9)])) == 3


def writes_to_a_copy_or_a_view(x):
    y = x + 1
    y.t().reshape(-1).mul_(2)
    return y


TELL_ONES = {
    "write": writes_to_a_copy_or_a_view,
    "layout": lambda x: x + x.t().is_contiguous(),
    "squeeze": lambda x: (x * 2).squeeze(),
    "squeeze_dim": lambda x: torch.squeeze(x * 2, 0).sum(0),
    "broadcast": lambda x: x[:, None] * x.t()[None, :1, :1] + x.mean(0),
    "variance": lambda x: x.var(0).nan_to_num(7.0),
    "empty_slice": lambda x: torch.cat([x[1:], x[:-1]]).sum(0),
}


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("function", TELL_ONES.values(), ids=TELL_ONES)
def test_a_model_that_can_tell_a_size_of_1_gives_eagers_answer_there(device, function):
    calls = [torch.randn(size, device=device) for size in [(2, 3), (4, 3), (1, 3), (3, 3)]]
    fast = nbtune.compile(function, calls[0], up_to=calls[1], strict=True)
    assert compiled_calls(fast, function, *calls) == len(calls)
    assert not any("cannot be padded" in note for note in fast.report.notes)


def test_a_padding_rule_that_fails_costs_only_the_padding(device, monkeypatch):
    monkeypatch.setattr("compiler.padding.graph.rule_for", lambda node: lambda *args: 1 / 0)
    fast = nbtune.compile(lambda x: x.flip(0), torch.ones(2, device=device), strict=True, compile_after=0)
    assert compiled_calls(fast, lambda x: x.flip(0), *(torch.randn(size, device=device) for size in (5, 7))) == 2
    assert any("cannot be padded" in note for note in fast.report.notes)


def test_an_index_beyond_a_short_size_is_eagers_error(device):
    fast = nbtune.compile(lambda x: x[2] + x[-3], torch.ones(4, device=device), up_to=torch.ones(9, device=device))
    for length in (1, 2):
        with pytest.raises(IndexError):
            fast(torch.ones(length, device=device))


@pytest.mark.parametrize(
    ("largest", "message"), [(torch.ones(1, 9), "smaller tensor"), (torch.ones(9), "a call like the example")]
)
def test_a_bad_up_to_is_refused(largest, message):
    with pytest.raises(UsageError, match=message):
        nbtune.compile(torch.sin, torch.ones(2, 4), up_to=largest)


def test_a_tuned_config_carries_the_buckets(tmp_path, device, ids):
    model, options = Pooled().eval().to(device), {"up_to": ids(4, 30), "config": tmp_path / "net.json", "strict": True}
    tuned = controller_of(nbtune.autotune(model, ids(2, 8), trials=8, **options))
    again = controller_of(nbtune.compile(model, ids(2, 8), **options))
    assert len(again.searched_programs) == len(tuned.searched_programs) > 1
    assert all(again.settings.chooser.graph(program.key, program.device) for program in again.searched_programs)


def test_a_marked_size_is_general_from_the_start(device, ids, traces):
    model, example = Pooled().eval().to(device), ids(2, 13)
    torch._dynamo.mark_dynamic(example, 1)
    fast = nbtune.compile(model, example, strict=True, freeze=True)
    traces.clear()
    torch._dynamo.mark_dynamic(marked := ids(2, 11), 1)
    assert compiled_calls(fast, model, example, marked, ids(2, 9)) == 3
    assert not traces


def test_a_branch_on_a_size_is_followed(device):
    def function(x):
        return (x.sum(0) if len(x) > 10 else x.amax(0)), len(x) // 2

    fast = nbtune.compile(function, strict=True, freeze=True, compile_after=0)
    lengths = [4, 6, 12, 5, 20, 10, 11, 1]
    assert compiled_calls(fast, function, *(torch.randn(length, 3, device=device) for length in lengths)) == len(
        lengths
    )


BRANCHES = {
    "threshold": lambda x, y: x + 1 if x.shape[1] > 6 else x - y.amax(),
    "parity": lambda x, y: x * y.amax() if x.shape[1] % 2 else -x * y.amax(),
    "equal sizes": lambda x, y: x + y if x.shape == y.shape else x * y.amax(),
    "a tensor that is only measured": lambda x, y: x + 1 if x.shape[1] == y.shape[1] else x - 1,
    "layout": lambda x, y: x + y.amax() if x.is_contiguous() else x - y.amax(),
}


@pytest.mark.parametrize("name", BRANCHES)
@torch.no_grad()
def test_new_sizes_of_a_frozen_model_take_their_own_way(name):
    function, draw = BRANCHES[name], random.Random(0)
    fast = nbtune.compile(function, (torch.randn(2, 3), torch.randn(2, 3)), strict=True, freeze=True, compile_after=1)
    for _ in range(80):
        first = draw.randint(1, 12)
        x, y = torch.randn(2, first), torch.randn(2, draw.choice([first, first, draw.randint(1, 12)]))
        assert_as_eager(fast, function, x.T.contiguous().T if draw.random() < 0.15 else x, y)
        background.wait()
    assert fast.report.calls["compiled"] > 40


def test_new_sizes_of_a_frozen_model_skip_its_other_guards(ids, device, monkeypatch):
    model = Pooled().eval().to(device)
    fast = nbtune.compile(model, ids(2, 5), up_to=ids(8, 40), strict=True, freeze=True)
    fast(ids(3, 9))
    with monkeypatch.context() as patch:
        patch.delattr(DynamoCapture, "match")
        assert compiled_calls(fast, model, ids(4, 11), ids(7, 33), ids(1, 2)) == 3
    model.scale = 3.0
    assert_as_eager(fast, model, ids(5, 17))


@torch.no_grad()
def test_a_call_of_all_ones_does_not_keep_other_sizes_static(traces):
    def function(x):
        return x.squeeze().cos()

    fast = nbtune.compile(function, torch.randn(4, 4), strict=True, compile_after=0)
    assert compiled_calls(fast, function, torch.randn(1, 1), torch.randn(5, 6)) == 2
    traces.clear()
    assert compiled_calls(fast, function, torch.randn(3, 7), torch.randn(9, 2)) == 2 and not traces
    assert not nbtune.compile(function, torch.randn(2, 2), up_to=torch.randn(8, 9), strict=True).report.notes


def test_a_size_that_the_trace_fixes_is_compiled_when_it_recurs(device):
    def function(x):
        return sum(x[row] * row for row in range(len(x)))

    fast = nbtune.compile(function, torch.randn(2, 3, device=device), strict=True)
    calls = {length: torch.randn(length, 3, device=device) for length in range(3, 9)}
    assert compiled_calls(fast, function, *calls.values()) == 1
    assert compiled_calls(fast, function, calls[8], calls[8], calls[8]) == 2


def pyramid(image, words, stages=12):
    """Unchecked, the expression for its last height would have tens of thousands of terms."""
    for _ in range(stages):
        image = F.avg_pool2d(F.pad(image, (0, 0, 0, -image.shape[2] % 3)), (3, 1), (2, 1))
    return image.mean((1, 2, 3)) + words.mean(1)


def test_a_size_too_slow_to_trace_with_stays_static_and_the_others_still_vary(device, traces):
    def call(batch, height, length):
        return torch.randn(batch, 2, height, 2, device=device), torch.randn(batch, length, device=device)

    fast = nbtune.compile(pyramid, call(2, 40, 5), strict=True, compile_after=0)
    for height in (40, 50):
        assert_as_eager(fast, pyramid, *call(3, height, 7))
        assert any("at so many stages" in note for note in fast.report.notes) == (height == 50)
        assert height == 40 or len(traces) == 1
        traces.clear()
        assert_as_eager(fast, pyramid, *call(5, height, 9))
        assert not traces
    assert fast.report.calls == {"compiled": 4, "eager": 0} and not fast.report.fallbacks


def test_such_a_size_after_a_graph_break_gets_the_note_too(monkeypatch):
    def broken(*arguments):
        torch._dynamo.graph_break()
        return pyramid(*arguments)

    def call(height):
        return torch.randn(2, 2, height, 2), torch.randn(2, 5), 2

    monkeypatch.setattr(growth_private, "_MOST_TERMS", 5)
    fast = nbtune.compile(broken, call(12), compile_after=0, strict=True)
    assert_as_eager(fast, broken, *call(23))
    assert fast.report.calls == {"compiled": 1, "eager": 0}
    assert sum("at so many stages" in note for note in fast.report.notes) == 1


def test_up_to_waits_for_such_a_size(device, monkeypatch):
    def call(height):
        return torch.randn(2, 2, height, 2, device=device), torch.randn(2, 5, device=device), 2

    monkeypatch.setattr(growth_private, "_MOST_TERMS", 5)
    fast = nbtune.compile(pyramid, call(12), up_to=call(30), strict=True)
    assert_as_eager(fast, pyramid, *call(23))
    assert fast.report.calls == {"compiled": 1, "eager": 0}


def test_an_op_with_no_rule_gets_a_plan_for_each_size_from_one_trace(device, traces):
    def function(x):
        return torch.fft.rfft(x).abs()

    fast = nbtune.compile(function, torch.randn(3, 8, device=device), compile_after=0, strict=True)
    traces.clear()
    calls = [torch.randn(3, length, device=device) for length in (10, 12, 18)]
    assert compiled_calls(fast, function, *calls) == 3
    assert len(traces) == 1
    assert any("cannot be padded" in note for note in fast.report.notes)


def test_graphs_between_breaks_are_general_too(device, traces):
    def function(x):
        length, y = x.size(1), x.softmax(1)
        torch._dynamo.graph_break()
        return (y * x).mean(1) * length

    fast = nbtune.compile(function, torch.randn(3, 8, device=device), compile_after=0, strict=True)
    fast(torch.randn(3, 10, device=device))
    traces.clear()
    assert compiled_calls(fast, function, *(torch.randn(3, length, device=device) for length in range(11, 24))) == 13
    assert not traces


def test_arguments_that_are_written_to_or_have_gaps(device):
    def function(x):
        return x.add_(1).t(), x.mean(1)

    fast = nbtune.compile(function, compile_after=0, strict=True, freeze=True)
    for length in (4, 6, 9, 3, 7):
        ours, theirs = (torch.arange(60.0, device=device).view(3, 20) for _ in range(2))
        torch.testing.assert_close(fast(ours[:, :length]), function(theirs[:, :length]), check_stride=True)
        assert torch.equal(ours, theirs)
    assert fast.report.calls == {"compiled": 5, "eager": 0}


def test_training_on_batches_of_any_length(device, traces):
    model = Pooled().to(device)
    fast = nbtune.compile(model, strict=True, compile_after=0)
    for length in (5, 9, 12, 7, 3):
        ids = torch.randint(20, (2, length), device=device)
        ours, theirs = (
            torch.autograd.grad(sum(y.square().sum() for y in net(ids)), model.parameters()) for net in (fast, model)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert (len(traces), fast.report.calls["eager"]) == (2, 0)


def test_a_forgotten_no_grad_still_gives_gradients(device):
    model = Pooled().eval().to(device)
    fast = nbtune.compile(model, strict=True, compile_after=0)
    for length in (5, 9, 7):
        ids = torch.randint(20, (2, length), device=device)
        torch.testing.assert_close(
            *(torch.autograd.grad(net(ids)[1].sum(), model.parameters()) for net in (fast, model))
        )
    assert fast.report.calls["eager"] == 0


@pytest.mark.parametrize("freeze", [False, True], ids=["guarded", "frozen"])
def test_floats_that_vary_are_inputs(device, ids, traces, freeze):
    model, x = Pooled().eval().to(device), ids(2, 5)

    def guided(x, weight):
        return torch.lerp(*model(x)[0], weight) / (1 + weight)

    fast = nbtune.compile(guided, (x, 0.5), strict=True, freeze=freeze, compile_after=0)
    fast(x, 0.7)
    model.scale = 2.0
    fast(x, 0.7)
    traces.clear()
    for weight, model.scale in zip([0.1, -3.0, 0.0, 1.0, 7.5], [0.5, 0.5, 1.0, -2.0, 0.0], strict=True):
        assert_as_eager(fast, guided, x, weight)
    assert (traces, fast.report.calls["eager"]) == ([], 0)
    assert any("scale` changed from 1.0 to 2.0" in event.reason for event in fast.report.events)


def test_a_dropout_rate_that_varies_is_an_input(device, traces):
    model, x = nn.Dropout(0.1), torch.ones(100, 100, device=device)
    fast = nbtune.compile(model, x, strict=True)
    model.p = 0.2
    fast(x)
    traces.clear()
    for model.p in (0.3, 0.6, 0.9):
        result = fast(x)
        assert (result == 0).float().mean().item() == pytest.approx(model.p, abs=0.03)
        assert result.max().item() == pytest.approx(1 / (1 - model.p))
    assert (traces, fast.report.calls["eager"]) == ([], 0)


def test_the_least_recently_used_plan_gives_way(device):
    fast, x = nbtune.compile(lambda x, count: x * count, max_plans=2, strict=True), torch.randn(4, device=device)

    def eager_calls(*counts):
        before = fast.report.calls["eager"]
        for count in counts:
            assert torch.equal(fast(x, count), x * count)
        return fast.report.calls["eager"] - before

    assert eager_calls(1, 2, 2, 2, 1) == 2
    assert eager_calls(*[3, 1, 2] * 5) == 5  # The others are in use, so none takes turns with it.
    assert eager_calls(1, 4, 4, 4, 4, 1) == 2
    assert (eager_calls(2), len(fast.report.plans)) == (1, 2)


def test_the_least_recently_used_bucket_gives_way(device):
    fast = nbtune.compile(torch.fft.rfft, torch.randn(8, device=device), max_plans=3, strict=True)
    for length in (10, 12, 14, 16):
        settle(fast, *[x := torch.randn(length, device=device)] * 2)
        assert compiled_calls(fast, torch.fft.rfft, x) == 1
    assert [plan.inputs for plan in fast.report.plans] == ["8 float32", "14 float32", "16 float32"]


@torch.no_grad()
def test_what_only_a_later_shape_leaves_in_aten_is_reported():
    fast = nbtune.compile(lambda x: x.det() if x.dim() == 2 else x.sin(), torch.ones(3), strict=True, compile_after=0)
    assert not fast.report.fallbacks
    assert fast(torch.eye(3)) == 1
    assert [fallback.kind for fallback in fast.report.fallbacks] == ["unsupported"]
