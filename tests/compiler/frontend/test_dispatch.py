"""When a call is compiled, and when it runs eagerly."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from compiler.engine.settings import Settings
from compiler.frontend import compile_model, controller_of
from compiler.frontend.key import call_key
from tests.compiler.frontend.support import prepared

pytestmark = pytest.mark.usefixtures("without_gradients")


def test_the_first_call_supplies_the_example(runs, freeze):
    phases, model = [], nn.Linear(3, 2).eval()
    fast = compile_model(model, Settings(freeze=freeze, strict=True, on_phase=phases.append))
    controller = controller_of(fast)
    controller.compilation.on_prepared = lambda: phases.append("prepared")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.ones(4))
    assert not controller.programs
    phases.clear()
    assert_close(fast(torch.ones(3)), model(torch.ones(3)))
    assert controller.programs and len(runs) == 2
    assert (phases[:4], phases[-2:]) == (["capture", "plan", "build", "eager"], ["check", "prepared"])


def test_a_new_kind_of_call_is_compiled_after_enough_calls(runs, freeze):
    x = torch.ones(2)
    fast, controller = prepared(lambda x, count: x * count, x, 1, freeze=freeze, compile_after=2)
    programs = controller.programs
    runs.clear()
    for count in [*range(2, 202), 2]:
        fast(x, count)
    assert runs == []
    assert_close(fast(x, 2), x * 2)
    assert runs and controller.programs == programs


def test_more_kinds_than_plans_do_not_take_turns_for_ever(runs):
    x, counts = torch.ones(2), range(1, 6)
    fast, controller = prepared(lambda x, count: x * count, x, 1, freeze=True, compile_after=0, max_plans=3)
    for _ in range(3):
        runs.clear()
        compilations = sum(event.kind == "compiled" for event in controller.ledger.events)
        assert [fast(x, count)[0] for count in counts] == list(counts)
    assert len(runs) == 3 and "max_plans" in controller.notes[0]
    assert compilations == sum(event.kind == "compiled" for event in controller.ledger.events)


def test_all_that_a_graph_assumes_is_in_the_key():
    x, y = torch.ones(2, 2, 2)
    calls = [(x,), (x.t(),), (x[0],), (x.double(),), (x.to("meta"),), (x.to_sparse(),), (x, x), (x, y), ([x, y],)]
    calls += [(x.cfloat(),), (x.cfloat().conj(),), *((x, value) for value in (1, 1.0, True, 0.0, -0.0, "1", None))]
    keys = [call_key(args, {}, False)[0] for args in calls] + [call_key((x,), {}, True)[0]]
    with torch.autocast("cpu"):
        keys.append(call_key((x,), {}, False)[0])
    for flags in (torch.backends.cudnn, torch.backends.cuda.matmul):
        flags.allow_tf32 = not flags.allow_tf32
        keys.append(call_key((x,), {}, False)[0])
        flags.allow_tf32 = not flags.allow_tf32
    assert len(set(keys)) == len(keys)
    assert call_key((x, float("nan")), {}, False)[0] == call_key((y, float("nan")), {}, False)[0]


def test_a_sparse_input_runs_eagerly_and_says_so(freeze):
    x = torch.eye(3).to_sparse()
    fast, controller = prepared(lambda x: (x @ torch.ones(3, 2)).relu(), x, freeze=freeze)
    assert_close(fast(x), torch.ones(3, 2))
    assert controller.fallbacks


def test_prefer_eager(runs, freeze):
    fast, controller = prepared(torch.sin, torch.ones(2), freeze=freeze)
    controller.prefer_eager("Eager is faster.")
    runs.clear()
    for _ in range(4):
        assert_close(fast(torch.ones(2)), torch.ones(2).sin())
    assert (runs, controller.programs, controller.notes) == ([], [], ["Eager is faster."])


def test_trial_calls_leave_no_trace(runs, freeze):
    class Recorder(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("slots", torch.zeros(2, 3))
            self.register_buffer("cursor", torch.zeros(1, dtype=torch.long))

        def forward(self, x):
            self.slots.index_copy_(0, self.cursor, x.add_(torch.rand_like(x)))
            self.cursor.add_(1)
            return self.slots.sum()

    model, x = Recorder().eval(), torch.ones(1, 3)
    _, controller = prepared(model, x, freeze=freeze)
    state = torch.get_rng_state()
    runs.clear()
    with controller.trial_calls() as calls:
        for _ in range(5):
            calls.eager(), calls.compiled()
    assert "graphs alone" in calls.note
    assert len(runs) == 5 and torch.equal(state, torch.get_rng_state())
    assert not model.slots.any() and model.cursor == 0 and x.tolist() == [[1, 1, 1]]
    assert controller.check().right


class Checkpointing(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if torch.is_grad_enabled() else 1)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_model_that_reads_the_grad_mode_is_checked_while_it_runs_unless_autograd_sees_it(
    runs, monkeypatch, has_gradients
):
    monkeypatch.setattr("compiler.engine.program.Program.is_ready", True)
    model, x = Checkpointing(3, 2).eval(), torch.ones(3)
    fast = compile_model(model, Settings(freeze=True, strict=True))
    with torch.set_grad_enabled(has_gradients):
        for _ in range(3):
            fast(x)
        runs.clear()
        with torch.no_grad():
            model.weight.add_(1)
        assert_close(fast(x), model(x))
    assert len(runs) == (1 if has_gradients else 2)  # An early run is thrown away.
