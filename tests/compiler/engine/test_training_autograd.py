"""What autograd sees of a compiled training call: its segments, the paths between its results, and higher orders."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nbtune
from compiler.engine.passes import Passes
from compiler.frontend import controller_of
from compiler.support.errors import UsageError
from tests.compiler.engine.support import Formula, assert_same, backward_of, executable_of, network
from tests.compiler.engine.test_training_loops import LOOPS
from tests.models.support import executor_for


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr("compiler.engine.passes._SEGMENT_BYTES", 1)


def reran(fast):
    return any("second forward pass" in note for note in controller_of(fast).notes)


def test_every_loop_holds_in_segments_of_generated_kernels(pair, device, small_segments):
    a, b = torch.randn(2, 5, 6, device=device)
    fast, twin = pair(network(device), a, executor=executor_for(device))
    executable = executable_of(fast)
    assert len(executable.runners) > 2 and executable.triton_kernels and executable.passes().graphs
    for loop in (loop for loop in LOOPS if loop.__name__ not in ("many_calls", "updates_by_assignment")):
        assert_same(lambda model, loop=loop: loop(model, a, b), fast, twin, rtol=1e-3, atol=1e-4)
    assert not reran(fast)


def test_a_parameters_hook_fires_before_the_earlier_layers_backward_pass(pair, device, small_segments, monkeypatch):
    fast, _ = pair(
        nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3))).to(device), x := torch.ones(4, 8, device=device)
    )
    events, run = [], Passes.run
    monkeypatch.setattr(Passes, "run", lambda passes, part, *rest: events.append(part) or run(passes, part, *rest))
    for name, weight in fast.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda _, name=name: events.append(name))
    fast(x).sum().backward()
    assert events == [0, 1, "2.weight", 2, "1.weight", 3, "0.weight"]


def test_autograd_takes_each_segments_gradients_without_a_copy(pair, device, small_segments):
    fast, _ = pair(network(device), x := torch.randn(5, 6, device=device))
    given = {}
    for each in fast.parameters():
        each.register_hook(lambda gradient, each=each: given.update({each: gradient.data_ptr()}))
    fast(x).sum().backward()
    assert given == {each: each.grad.data_ptr() for each in fast.parameters()}


def test_a_backward_pass_that_stops_early_frees_the_calls_workspace(pair, device, small_segments):
    fast, _ = pair(network(device), x := torch.randn(5, 6, device=device))
    losses = []
    for _ in range(3):
        losses.append(fast(x).sum())
        torch.autograd.grad(losses[-1], fast[4].weight)
    assert len(executable_of(fast)._passes) == 1


def test_the_passes_and_the_shapes_share_one_block(pair, device):
    layers = (layer for _ in range(4) for layer in (nn.Linear(32, 32), nn.Tanh()))
    small, large = (torch.randn(size, 32, device=device) for size in (1, 64))
    options = {"executor": executor_for(device), "disable": frozenset({"parallel_branches"}), "compile_after": 0}
    fast, twin = pair(nn.Sequential(*layers).to(device), small, **options)
    for x in (small, large, small):
        assert_same(backward_of(x), fast, twin, rtol=1e-3, atol=1e-4)
    controller = controller_of(fast)
    executables = [program.executable for program in (*controller.programs, *controller.later_programs)]
    assert (
        len({graph.block.data_ptr() for each in executables for graph in each.passes().graphs}) == 1 < len(executables)
    )
    buffers = executables[1].plan.buffers
    written = {buffer for step in executables[1].plan.call_steps for buffer in step.outputs}
    assert executables[1].runners[0].block_bytes < 0.7 * sum(buffers[buffer].nbytes for buffer in written)


def stages(self, x):
    first = self.drop(self.norm(self.a(x))).tanh()
    second = self.b(first).sin() + first
    return second.square().mean(), first, second, second[:, 0]


def staged(device="cpu"):
    parts = {
        "a": nn.Linear(6, 8, bias=False),
        "norm": nn.BatchNorm1d(8),
        "drop": nn.Dropout(0.25),
        "b": nn.Linear(8, 8),
    }
    return Formula(stages, **parts).to(device)


def hooks(model, x):
    loss, first, second, column = model(x)
    first.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    second.register_hook(lambda gradient: gradient * 3)
    second = second.sum()
    del first
    (loss + column.sum() + second).backward()


def blocked(model, x):
    loss, first, *_ = model(x)
    first.register_hook(torch.zeros_like)
    loss.backward()
    assert not model.a.weight.grad.any()


def retained(model, x):
    loss, first, second, _ = model(x)
    first.retain_grad(), second.retain_grad()
    model(x * 2)
    loss.backward(retain_graph=True)
    (loss + first.sum()).backward()
    return first.grad, second.grad


def class_activation_map(model, x):
    loss, first, *_ = model(x)
    slope = torch.autograd.grad(loss, first, retain_graph=True)
    return slope, torch.autograd.grad(loss, [first, model.a.weight])


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    model.b.weight.register_hook(lambda gradient: gradient * 2)
    (loss, *_), (other, *_) = model(x), model(x * 2)
    [slope] = torch.autograd.grad(loss, x, create_graph=True)
    (slope.square().sum() + loss * other).backward()
    return slope, x.grad


def hessian_vector_product(model, x):
    parameters = list(model.parameters())
    slopes = torch.autograd.grad(model(x)[0], parameters, create_graph=True)
    return torch.autograd.grad(sum(each.sin().sum() for each in slopes), parameters)


def penalty_on_an_activation(model, x):
    loss, first, *_ = model(x)
    [slope] = torch.autograd.grad(loss, first, create_graph=True)
    slope.square().sum().backward()


@pytest.mark.parametrize(
    "use",
    [
        hooks,
        blocked,
        retained,
        class_activation_map,
        gradient_penalty,
        hessian_vector_product,
        penalty_on_an_activation,
    ],
)
def test_autograd_finds_every_path(use, pair, passes, device):
    x = torch.randn(5, 6, device=device)
    fast, twin = pair(staged(device), x.clone().requires_grad_(use is gradient_penalty), compile_after=0)
    assert_same(lambda model: (use(model, x), torch.rand(3, device=device)), fast, twin)
    assert "forward" in passes and reran(fast)


@pytest.mark.parametrize("is_view", [False, True])
def test_hooks_on_results_that_share_their_memory(is_view, pair):
    def formula(self, x):
        whole = self.a(x) if is_view else self.a(x).tanh()  # A layer's result for a batch of sequences is a view.
        column = whole[:, 0]
        return self.b(column).sum() + whole.cos().sum(), column, whole

    def use(model):
        results, seen = model(x), {}
        for place in hooked:
            results[place].register_hook(lambda gradient, place=place: seen.setdefault(place, gradient).square())
        sum(each.sin().sum() for each in results).backward()
        return seen

    fast, twin = pair(Formula(formula, a=nn.Linear(6, 8), b=nn.Linear(8, 2)), x := torch.randn(2, 5, 6))
    for hooked in ((), (1,), (2,), (1, 2)):  # noqa: B007
        assert_same(use, fast, twin)


def test_a_hook_sees_the_paths_through_writes_in_place(pair):
    def formula(self, x, total):
        table = self.b(x)
        hidden = self.a(x).tanh()
        table[:, :2] = hidden[:, :2]
        total.add_(hidden.sin())
        return table, hidden, hidden.square().sum()

    def use(model):
        total = x.new_ones(5, 8, requires_grad=True) * 2
        table, hidden, loss = model(x, total)
        hidden.register_hook(torch.square)
        (table.cos().sum() + total.square().sum() + loss).backward()

    x, total = torch.randn(5, 6), torch.ones(5, 8, requires_grad=True) * 2
    fast, twin = pair(Formula(formula, a=nn.Linear(6, 8), b=nn.Linear(6, 8)), x, total, compile_after=0)
    assert_same(use, fast, twin)
    assert reran(fast)


def test_a_call_that_nobody_looks_into_runs_its_compiled_backward_pass_and_keeps_nothing(pair, passes, device):
    x = torch.randn(5, 6, device=device)
    fast, twin = pair(staged(device), x)
    assert_same(lambda model: sum(each.sum() for each in model(x)).backward(), fast, twin)
    assert passes == ["forward", "backward"] and not reran(fast)
    gc.disable()
    try:
        loss, first, *_ = fast(given := x.clone())
        held = weakref.ref(first), weakref.ref(given)
        del first, given
        loss.backward()
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


def test_a_jacobian_is_taken_through_all_segments(pair, device, small_segments):
    x = torch.randn(5, 6, device=device)
    fast, twin = pair(network(device), x)

    def jacobian(model):
        result = model(x).sum(0).sin()
        return torch.autograd.grad(result, list(model.parameters()), torch.eye(3, device=device), is_grads_batched=True)

    assert_same(jacobian, fast, twin)


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_in_a_bucket_a_second_order_is_right_or_refused(rate, device):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(rate), nn.Linear(8, 1)).to(device)
    small, large, x = (torch.randn(size, 6, device=device, requires_grad=True) for size in (2, 8, 5))
    fast = nbtune.compile(model, small, up_to=large, strict=True)

    def penalty(model):
        [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)

    if rate:
        with pytest.raises(UsageError, match="Call the original model"):
            penalty(fast)
    else:
        assert_close(penalty(fast), penalty(model))
    assert fast.report.calls == {"compiled": 1, "eager": 0}


@pytest.mark.parametrize(
    ("rest", "is_whole"),
    [
        (lambda self, hidden: self.head(hidden), True),
        (lambda self, hidden: (self.head(hidden), hidden * 2), False),
        (lambda self, hidden: self.head(hidden) * (1 + hidden.requires_grad), False),
    ],
    ids=["unseen", "returned", "asked"],
)
def test_an_activation_that_is_made_to_require_a_gradient(rest, is_whole, pair):
    model = Formula(lambda self, x: rest(self, x.sin().requires_grad_()), head=nn.Linear(6, 2))
    fast, twin = pair(model, x := torch.randn(5, 6))

    def use(model):
        results = result if isinstance(result := model(x), tuple) else (result,)
        results[0].sum().backward()
        return results, [each.requires_grad for each in results]

    assert_same(use, fast, twin)
    assert is_whole != any(each.kind == "graph_break" for each in controller_of(fast).fallbacks)
