"""A compiled function that makes a whole step: backward(), clipping, the optimiser and its schedule."""

import copy
import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from torch.testing import assert_close

import nbtune
from compiler.engine.optimizer import FusedOptimizer
from compiler.engine.settings import Settings
from compiler.engine.training_program import TrainingProgram
from compiler.frontend import controller_of
from compiler.runtime.cuda_graph import CudaGraph
from compiler.runtime.multi_tensor import MultiTensorUpdate
from tests.compiler.engine.support import gradients
from tests.models.support import executor_for

STEPS = 4
ADAMW = partial(AdamW, lr=0.02, eps=1e-3)


def loss_of(job, x, y):
    return nn.functional.cross_entropy(job.model(x), y)


def plain(job, x, y):
    loss = loss_of(job, x, y)
    loss.backward()
    job.optimizer.step()
    job.optimizer.zero_grad()
    return loss


def zero_first(job, x, y):
    job.model.train()
    job.model.zero_grad()
    logits = job.model(x)
    loss = nn.functional.cross_entropy(logits, y)
    loss.backward()
    norm = clip_grad_norm_(job.model.parameters(), 0.3)
    job.optimizer.step()
    job.scheduler.step()
    job.total += loss.detach()
    return {"loss": loss, "norm": norm, "right": (logits.argmax(1) == y).sum()}


def clipped_by_value(job, x, y):
    job.optimizer.zero_grad(set_to_none=True)
    loss_of(job, x, y).backward()
    clip_grad_value_(job.optimizer.param_groups[0]["params"], clip_value=0.02)
    job.optimizer.step()


def scaled(job, x, y):
    job.optimizer.zero_grad()
    loss = loss_of(job, x, y) * job.blow_up
    job.scaler.scale(loss).backward()
    job.scaler.unscale_(job.optimizer)
    norm = clip_grad_norm_(job.model.parameters(), 0.3)
    job.scaler.step(job.optimizer)
    job.scaler.update()
    return norm


def loss_as_a_number(job, x, y):
    return plain(job, x, y).item()


def counted(job, x, y):
    loss = plain(job, x, y)
    job.count += 1
    return loss


def with_an_average(job, x, y):
    loss = plain(job, x, y)
    with torch.no_grad():
        job.total.lerp_(job.model[0].weight.sum(), 0.5)
    return loss


def reads_the_rate(job, x, y):
    group = job.optimizer.param_groups[0]
    plain(job, x, y)
    job.scheduler.step()
    return group["lr"], job.scheduler.get_last_lr()[0]


def reads_a_gradient(job, x, y):
    job.optimizer.zero_grad()
    loss_of(job, x, y).backward()
    size = job.model[0].weight.grad.norm()
    job.optimizer.step()
    return size


def sets_the_rate(job, x, y):
    for group in job.optimizer.param_groups:
        group["lr"] = job.rate
    return plain(job, x, y)


def uses_the_norm(job, x, y):
    loss_of(job, x, y).backward()
    size = clip_grad_norm_(job.model.parameters(), 0.3).log()
    job.optimizer.step()
    job.optimizer.zero_grad()
    return size


def in_two_halves(job, x, y):
    for half, labels in zip(x.chunk(2), y.chunk(2), strict=True):
        loss_of(job, half, labels).backward()
    job.optimizer.step()
    job.optimizer.zero_grad()


def loss_after_the_update(job, x, y):
    plain(job, x, y)
    return loss_of(job, x, y)


def adversarial(job, x, y):
    job.optimizer.zero_grad()
    fake = job.model[:3](x)
    job.model[3](fake.detach()).square().mean().backward()
    job.optimizer.step()
    job.optimizer.zero_grad()
    job.model[3](fake).mean().backward()


@pytest.fixture
def ran(monkeypatch):
    """Names each whole step, and each update by our kernels."""
    seen = []
    for owner, name in ((TrainingProgram, "step"), (MultiTensorUpdate, "load")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, run=original, name=name: (seen.append(name), run(*args))[1])
    return seen


class Job:
    def __init__(self, device, optimizer=ADAMW):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)).to(
            device
        )
        self.optimizer, self.count, self.rate = optimizer(self.model.parameters()), 0, 0.1
        self.scheduler = lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (step + 1))
        self.scaler = torch.amp.GradScaler(device, init_scale=2.0**70, growth_interval=2)
        self.total, self.blow_up = torch.zeros((), device=device), torch.ones((), device=device)


def outcome(job):
    state = job.optimizer.state_dict()
    rates = [group["lr"] for group in state["param_groups"]]
    scale = job.scaler.get_scale()
    return copy.deepcopy((job.model.state_dict(), gradients(job.model), state["state"], rates, scale, job.total))


def follow(step, device, optimizer=ADAMW, between=None, sizes=(8,) * STEPS, kernels=True, disable=(), **tolerances):
    """Asserts that each compiled step leaves all as eager's does."""
    ours, theirs = Job(device, optimizer), Job(device, optimizer)
    executor = executor_for(device) if kernels else "auto"
    fast = nbtune.compile(
        lambda *batch: step(ours, *batch), executor=executor, strict=True, compile_after=0, disable=disable
    )
    for number, size in enumerate(sizes):
        batch = torch.randn(size, 6, device=device), torch.randint(3, (size,), device=device)
        if between:
            between(ours, number), between(theirs, number)
        with warnings.catch_warnings(action="error"):  # Such as a scheduler's, if it misses the optimiser's step.
            result = fast(*batch)
        expected = step(theirs, *batch), outcome(theirs)
        assert_close((result, outcome(ours)), expected, equal_nan=True, **{"rtol": 1e-4, "atol": 1e-5} | tolerances)
    assert fast.report.calls == {"compiled": len(sizes), "eager": 0}
    return fast, ours


@pytest.mark.parametrize("step", [plain, zero_first, clipped_by_value])
def test_a_step_is_one_graph(step, device, ran):
    fast, _ = follow(step, device)
    assert ran.count("step") == STEPS - 1 and not fast.report.fallbacks and fast.report.triton_kernels
    assert not any("because" in note for note in fast.report.notes if "graphs alone" not in note)


def test_without_the_option_torch_makes_the_update(device, ran):
    follow(plain, device, disable="whole_step")
    assert "step" not in ran


def test_it_is_one_replay(device, ran, monkeypatch):
    fast, _ = follow(plain, device)
    replay, replays = CudaGraph.replay, []
    monkeypatch.setattr(CudaGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
    loss = fast(torch.randn(8, 6, device=device), torch.randint(3, (8,), device=device))
    assert len(replays) == 1 and loss.requires_grad
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_a_step_and_backs_off(device, ran, fused):
    def between(job, number):
        job.blow_up.fill_(torch.inf if number == 2 else 1)
        if number == 3:
            job.optimizer.zero_grad()

    def step(job, x, y):
        norm = scaled(job, x, y)
        job.optimizer.zero_grad()
        return norm

    fast, job = follow(step if fused else scaled, device, partial(ADAMW, fused=fused), between, (8,) * 5)
    assert ran.count("step") == 4 and not fast.report.fallbacks
    assert job.optimizer.state[job.model[0].weight]["step"] == 4


def test_a_disabled_scaler_is_no_obstacle(ran):
    fast, _ = follow(
        scaled, "cpu", between=lambda job, number: number or setattr(job, "scaler", torch.amp.GradScaler(enabled=False))
    )
    assert ran.count("step") == STEPS - 1 and not fast.report.fallbacks


def test_autocast_gradients_reach_the_update_unwidened(device, ran):
    def step(job, x, y):
        job.optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of(job, x, y)
        loss.backward()
        job.optimizer.step()

    fast, _ = follow(step, device, partial(SGD, lr=0.01), rtol=0.05, atol=0.01)
    [program] = controller_of(fast).programs
    assert ran.count("step") == STEPS
    assert [dtype for dtype, _ in program.gradient_types().values()].count(torch.bfloat16) == 3


@pytest.mark.parametrize("step", [loss_as_a_number, counted, with_an_average, reads_the_rate])
def test_python_after_the_update_leaves_it_whole(step, device, ran):
    fast, job = follow(step, device)
    assert ran.count("step") == STEPS - 1 and len(controller_of(fast).later_programs) == 0
    assert job.count == STEPS * (step is counted)
    assert all(each.where.startswith(__file__) and "step_unsupported" not in each.op for each in fast.report.fallbacks)


@pytest.mark.parametrize(
    "step", [reads_a_gradient, sets_the_rate, uses_the_norm, in_two_halves, loss_after_the_update, adversarial]
)
def test_python_that_depends_on_the_order_sees_eagers(step):
    def between(job, number):
        job.rate = 0.1 / (1 + number // 2)

    fast, _ = follow(step, "cpu", kernels=False, between=between)
    assert not any(each.op == "Tracing failed" for each in fast.report.fallbacks)


def test_accumulation(device, ran):
    def step(job, x, y):
        (loss_of(job, x, y) / 2).backward()
        if job.is_due:
            clip_grad_norm_(job.model.parameters(), 0.3)
            job.optimizer.step()
            job.optimizer.zero_grad()

    fast, _ = follow(step, device, between=lambda job, number: setattr(job, "is_due", number % 2 == 1))
    assert "load" in ran and any("earlier gradients" in note for note in fast.report.notes)


def test_sizes_that_vary(device, ran):
    fast, _ = follow(zero_first, device, sizes=(8, 8, 5, 6, 8, 5))
    assert ran.count("step") == 5 and not fast.report.fallbacks


def test_it_follows_changes_to_the_optimiser(device, ran):
    def between(job, number):
        if number == 2:
            job.optimizer.load_state_dict(copy.deepcopy(job.optimizer.state_dict()))
            job.optimizer.param_groups[0] |= {"weight_decay": 0.0, "betas": (0.5, 0.9)}
        if number == 3:
            job.optimizer.add_param_group({"params": job.model[3].parameters(), "lr": 0.1})
        job.model[0].weight.data.clamp_(-0.2, 0.2)

    def step(job, x, y):
        job.model.zero_grad()
        loss_of(job, x, y).backward()
        job.optimizer.step()

    follow(step, device, lambda parameters: ADAMW(list(parameters)[:3]), between, (8,) * 5)
    assert ran.count("step") == 3  # Torch makes the new group's state.


def test_a_frozen_model_takes_in_each_step(ran):
    job, batch = Job("cpu", partial(ADAMW, fused=True)), (torch.randn(8, 6), torch.randint(3, (8,)))
    step = nbtune.compile(partial(plain, job), executor="interpreter", strict=True)
    frozen = nbtune.compile(job.model, freeze=True, strict=True)
    for _ in range(3):
        job.model.train()
        step(*batch)
        with torch.no_grad():
            assert_close(frozen.eval()(batch[0]), job.model(batch[0]))
    assert ran.count("step") == 2


HOOKS = {
    "tensor": lambda job, hook: job.model[0].weight.register_hook(hook),
    "accumulated": lambda job, hook: job.model[0].weight.register_post_accumulate_grad_hook(hook),
    "optimiser": lambda job, hook: job.optimizer.register_step_post_hook(hook),
    "node": lambda job, hook: (
        node := torch.autograd.graph.get_gradient_edge(job.model[0].weight).node,
        node.register_hook(hook),
    ),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_is_added_later_fires(kind):
    def between(job, number):
        if number == 2:
            job.handle = HOOKS[kind](job, lambda *args: job.total.add_(1) and None)

    _, job = follow(plain, "cpu", between=between, kernels=kind == "node")
    assert job.total == 2


def test_a_hook_on_a_node_that_was_held_all_along_fires():
    def between(job, number):
        job.node = torch.autograd.graph.get_gradient_edge(job.model[0].weight).node
        if number == 3:
            job.node.register_hook(lambda *args: job.total.add_(1) and None)

    assert follow(plain, "cpu", between=between)[1].total == 1


def test_an_example_changes_nothing_and_the_optimiser_is_not_kept_alive():
    job, batch = Job("cpu"), (torch.randn(8, 6), torch.randint(3, (8,)))
    before = outcome(job)
    fast = nbtune.compile(lambda *batch: zero_first(job, *batch), batch, strict=True)
    assert fast.report.mode == "cpu" and not fast.report.fallbacks
    assert_close(outcome(job), before, rtol=0, atol=0)
    fast(*batch)
    old, job = weakref.ref(job.optimizer), Job("cpu")
    gc.collect()
    assert old() is None
    fast(*batch)
    assert len(job.optimizer.state) == 5


def test_other_optimisers_run_as_torchs_own(ran):
    fast, _ = follow(plain, "cpu", partial(torch.optim.RMSprop, eps=1e-3), kernels=False)
    assert not ran and not fast.report.fallbacks and any("RMSprop" in note for note in fast.report.notes)


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(SGD, lr=0.1, weight_decay=0.1, maximize=True),
        partial(SGD, lr=0.1, momentum=0.9, dampening=0.2),
        partial(SGD, lr=0.1, momentum=0.9, nesterov=True, fused=True),
        partial(Adam, weight_decay=0.1, amsgrad=True, betas=(0.0, 0.5)),
        partial(AdamW, lr=torch.tensor(0.01), fused=True),
        partial(AdamW, betas=(0.9, 0.99999), lr=0.01),  # Torch's fused kernel would round that beta to float32.
    ],
    ids=lambda each: " ".join([each.func.__name__, *each.keywords]),
)
def test_the_update_is_torchs(optimizer, device, ran):
    flat = torch.randn(9000, device=device)
    weights = [torch.randn(4, 3, 2, 2, device=device).to(memory_format=torch.channels_last), flat[1:4200], flat[4400:]]
    ours, theirs = (optimizer(each) for each in (weights, copy.deepcopy(weights)))
    fused = FusedOptimizer(Settings(strict=True, executor=executor_for(device), target="sm90"))
    for number in range(4):
        for one, other in zip(*(each.param_groups[0]["params"] for each in (ours, theirs)), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        version = flat._version
        fused.step(ours) if number else ours.step()
        theirs.step()
        assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
        assert_close(weights, theirs.param_groups[0]["params"])
    assert flat._version > version and "load" in ran
