"""The ways in which people order forward passes, backward passes and updates."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtune
from autotune.measure import timing
from compiler.frontend import controller_of
from compiler.runtime import lanes
from tests.compiler.engine.support import assert_same, backward_of, executable_of, network
from tests.models.support import executor_for


def siamese(model, a, b):
    (model(a) * model(b)).sum().backward()


def in_the_order_of_the_calls(model, a, b):
    for loss in [model(x).square().sum() for x in (a, b, a + b)]:
        loss.backward()


def abandoned_forward(model, a, b):
    model(a)
    kept = model(b)
    model(a + b).square().sum().backward()
    return kept


def retained_graph(model, a, b):
    result = model(a)
    result.sum().backward(retain_graph=True)
    model(b).sum().backward()
    result.square().sum().backward()


def accumulation(model, a, b):
    for x in (a, b):
        model(x).square().sum().backward()
    earlier = [parameter.grad for parameter in model.parameters()]
    model.zero_grad(set_to_none=True)
    model(a + b).square().sum().backward()
    return earlier


def functional_gradients(model, a, b):
    return [torch.autograd.grad(model(x).square().sum(), list(model.parameters())[1:]) for x in (a, b)]


def result_written_to(model, a, b):
    model(a).mul_(2).relu_().sum().backward()


def parameter_hooks(model, a, b):
    fired = []
    model[0].weight.register_hook(lambda gradient: gradient * 2)
    model[4].bias.register_post_accumulate_grad_hook(lambda bias: fired.append(bias.grad.clone()))
    model(a).square().sum().backward()
    return fired


def scaled_and_clipped(model, a, b):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(a.device.type)
    for x, factor in ((a, 1.0), (b, torch.inf), (b, 1.0)):
        optimizer.zero_grad()
        scaler.scale(model(x).square().sum() * factor).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


def updates_by_assignment(model, a, b):
    for x in (a, b, a, b):
        model.zero_grad()
        (model(x) * model(a)).mean().backward()
        for parameter in model.parameters():
            parameter.data = parameter.data - 0.1 * parameter.grad


def many_calls(model, a, b):
    sum(model(a + n * b).square().sum() for n in range(7)).backward()


def storage_freed_between_the_passes(model, a, b):
    weight, blockers = model[4].weight, []
    for x in (a, b, a):
        loss, values = model(x).square().sum(), weight.detach().clone()
        weight.untyped_storage().resize_(0)
        blockers.append(torch.full_like(values, torch.nan))  # It may take the old place.
        weight.untyped_storage().resize_(values.nbytes)
        weight.data.copy_(values)
        loss.backward()


LOOPS = [
    many_calls,
    storage_freed_between_the_passes,
    siamese,
    in_the_order_of_the_calls,
    abandoned_forward,
    retained_graph,
    accumulation,
    functional_gradients,
    result_written_to,
    parameter_hooks,
    scaled_and_clipped,
    updates_by_assignment,
]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_ends_as_in_eager(pair, passes, device, loop):
    a, b = torch.randn(2, 5, 6, device=device)
    assert_same(lambda model: loop(model, a, b), *pair(network(device), a))
    assert "backward" in passes


def test_fifty_steps_follow_eagers_loss(pair, passes, device, freeze):
    inputs, labels = torch.randn(16, 6, device=device), torch.randint(3, (16,), device=device)

    def train(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 0.02), []
        for _ in range(50):
            optimizer.zero_grad()
            losses.append(nn.functional.cross_entropy(model(inputs), labels))
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < 0.7 * losses[0]
        return losses

    assert_same(train, *pair(network(device), inputs, freeze=freeze), rtol=1e-3, atol=1e-4)
    assert passes == ["forward", "backward"] * 50


def test_freezing_parameters_and_switching_modes(pair, passes):
    x = torch.randn(5, 6)
    fast, twin = pair(network(), x, compile_after=0)
    changes = [
        lambda model: model[0].requires_grad_(False),
        lambda model: model[1].eval(),
        lambda model: model.eval(),
        lambda model: model.train().requires_grad_(),
    ]
    for change, trains in zip(changes, (True, True, False, True), strict=True):
        change(fast), change(twin)
        for _ in range(2):  # Torch 2.11 has no guard on `requires_grad`, so the first call may run eagerly.
            passes.clear(), fast.zero_grad(), twin.zero_grad()
            assert_same(backward_of(x), fast, twin)
        assert passes[-2:] == ["forward", "backward"] * trains
    assert not controller_of(fast).fallbacks


def test_a_frozen_models_validation_follows_its_training(pair, passes):
    def epochs(model):
        optimizer, answers = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(3):
            backward_of(x)(model.train())
            optimizer.step()
            with torch.no_grad():
                answers.append(model.eval()(x))
        return answers

    layers = nn.Conv1d(5, 5, 3, bias=False), nn.BatchNorm1d(5), nn.Tanh()
    x = torch.randn(2, 5, 6)
    fast, twin = pair(nn.Sequential(*layers), x, freeze=True, compile_after=0)
    assert_same(epochs, fast, twin)
    assert passes[-2:] == ["forward", "backward"] and len(controller_of(fast).later_programs) == 1


def test_a_new_batch_size_is_compiled_while_eager_calls_await_their_backward(pair, passes):
    x = torch.randn(4, 6)
    fast, twin = pair(network(), torch.randn(5, 6))
    assert_same(lambda model: sum(model(x + n).square().sum() for n in range(3)).backward(), fast, twin)
    assert passes[-2:] == ["forward", "backward"]


def test_an_eager_call_gets_the_idle_memory_of_compiled_ones_if_it_needs_that(pair, passes, device, monkeypatch):
    x, other = torch.randn(5, 6, device=device), torch.randn(4, 6, device=device)
    fast, twin = pair(network(device), x, executor=executor_for(device), compile_after=9)
    graph = executable_of(fast).passes().graphs[0]
    assert_same(backward_of(other), fast, twin)
    monkeypatch.setattr("compiler.runtime.lanes.free_bytes", lambda device: 0)
    assert_same(lambda model: (model(x).sum() * model(other).sum()).backward(), fast, twin)
    assert graph.is_captured
    assert_same(backward_of(other), fast, twin)
    assert graph.block is None
    assert_same(backward_of(x), fast, twin)
    assert passes == ["forward", "backward"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_model_under_checkpoint(pair, reentrant):
    x = torch.randn(5, 6, requires_grad=True)
    fast, twin = pair(network(), x)
    assert_same(lambda model: checkpoint(model, x, use_reentrant=reentrant).square().sum().backward(), fast, twin)
    assert any("checkpoint()" in note for note in controller_of(fast).notes) != reentrant


def test_misuse_is_an_error_as_in_eager(pair):
    x = torch.randn(5, 6)
    fast, _ = pair(network(), x)
    loss = fast(x).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    loss = fast(x).sum()
    torch.optim.SGD(fast.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_large_arena_is_freed_while_eager_is_timed(device, cuda_graphs, monkeypatch):
    def time_calls(calls, *args, **kwargs):
        seen[tuple(calls)] = sum(len(lane.graphs) for each in lanes._lanes.values() for lane in each)
        return {name: timing.Timing((9.0,) * 5 if name == "eager" else (1.0,) * 7) for name in calls}

    seen = {}
    for module in ("autotune.measure.speedup", "compiler.runtime.lanes"):
        monkeypatch.setattr(f"{module}.LARGE_BLOCK_BYTES", 0)
    monkeypatch.setattr(timing, "time_calls", time_calls)
    fast = nbtune.compile(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device), strict=True)
    fast(torch.randn(4, 8, device=device)).sum().backward()
    assert seen[("eager",)] == 0 < seen[("compiled",)] and fast.report.speedup_range == (9, 9)
