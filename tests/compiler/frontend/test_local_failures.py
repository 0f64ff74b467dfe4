"""One thing that cannot be compiled costs only itself."""

import copy

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.testing import assert_close

import nbtune
from tests.compiler.frontend.support import prepared
from tests.models.support import executor_for

pytestmark = pytest.mark.usefixtures("without_gradients")


def gemms(controller):
    """Those that one call runs in compiled graphs."""
    return sum("mm" in node.op for program in controller.programs for node in program.planner.graph.nodes)


class Gate(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def layers():
    return [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), Gate(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)]


class Looping(nn.Module):
    def __init__(self, loop):
        super().__init__()
        self.layers, self.loop = nn.ModuleList(layers()), loop

    def forward(self, x):
        return self.loop(self, x)


def plainly(net, x):
    for layer in net.layers:
        x = layer(x)
    return x


def numbered(net, x):
    kept = []
    for place, (layer, gain) in enumerate(zip(net.layers, range(1, 8), strict=True)):
        x = layer(x) * gain + place
        kept.append(x)
    return kept


def nested(net, x):
    for start in (0, 2):
        for place in range(start, 7 if start else 2):
            x = net.layers[place](x)
    return x


def by_children(net, x):
    for _, layer in net.layers.named_children():
        x = layer(x)
    return x


MODELS = {
    "sequential": lambda: nn.Sequential(*layers()),
    "nested sequentials": lambda: nn.Sequential(nn.Sequential(*layers()[:5]), *layers()[5:]),
    **{loop.__name__: lambda loop=loop: Looping(loop) for loop in (plainly, numbered, nested, by_children)},
}


@pytest.mark.parametrize("name", MODELS)
def test_the_layers_round_a_break_in_a_loop_stay_compiled(device, runs, name):
    model, x = MODELS[name]().to(device).eval(), torch.randn(2, 4, device=device)
    fast, controller = prepared(model, x)
    assert gemms(controller) == 4 and len(controller.programs) <= 5
    assert [(each.kind, each.where.startswith(__file__)) for each in controller.fallbacks] == [("graph_break", True)]
    for grad in (False, True):
        for fresh in (x, *torch.randn(4, 2, 4, device=device) * 9):
            runs.clear()
            with torch.set_grad_enabled(grad):
                assert_close(fast(fresh), model(fresh), rtol=1e-4, atol=1e-4)
            assert len(runs) >= (
                2 if grad else 3
            )  # With gradients, a graph that adds to a list runs on torch's kernels.


def test_a_sequential_with_a_break_follows_changes_and_trains(device):
    model, x = nn.Sequential(*layers()).to(device).eval(), torch.randn(2, 4, device=device)
    fast, _ = prepared(model, x, compile_after=0)
    torch.compile(model, backend="eager")(x)
    model[5] = nn.Sigmoid()
    model.append(nn.Linear(4, 2).to(device))
    assert_close(fast(x), model(x))
    twin = copy.deepcopy(model.train())
    with torch.enable_grad():
        for net in (fast, twin):
            net(x).square().sum().backward()
    assert_close([each.grad for each in model.parameters()], [each.grad for each in twin.parameters()])


def test_a_loop_sees_what_its_body_adds_to_its_list():
    def model(x):
        work = [x, x + 1]
        for item in work:
            if len(work) < 4 and item.sum() > -1e9:
                work.append(item * 2)
            x = x + item
        return x

    x = torch.randn(3)
    assert_close(prepared(model, x)[0](x), model(x))


def test_a_break_in_each_of_many_steps_acts_once_each():
    seen = []

    def model(x):
        for step in range(40):
            seen.append((step, x.sum().item()))
        return x + 1

    x = torch.ones(2)
    fast, _ = prepared(model, x)
    assert [fast(x).tolist(), fast(x).tolist()] == [[2, 2]] * 2 and seen == [(step, 2) for step in range(40)] * 2


@torch.library.custom_op("local::accumulate", mutates_args=("total", "extras"))
def accumulate(x: torch.Tensor, total: torch.Tensor, extras: list[torch.Tensor], *, gain: float = 2.0) -> torch.Tensor:
    total.add_(x * gain)
    for each in extras:
        each.neg_()
    return total.sum(0)


accumulate.register_fake(lambda x, total, extras, *, gain=2.0: total.new_empty(total.shape[1:]))


@torch.library.custom_op("local::double", mutates_args=("x",))
def double(x: torch.Tensor) -> None:
    x.mul_(2)


class Accumulating(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, x):
        y, z = super().forward(x).tanh(), x.cos()
        torch.ops.local.double(y[1])
        return (accumulate(y, self.total, [z]) + z).sin() + self.total


def test_a_custom_op_that_writes_stays_in_the_graph(device, freeze):
    model, x = Accumulating().to(device).eval(), torch.randn(2, 4, device=device)
    twin = copy.deepcopy(model)
    fast, controller = prepared(model, x, freeze=freeze, executor=executor_for(device))
    (program,) = controller.programs
    assert not model.total.any() and controller.fallbacks == [] and program.executable.triton_kernels > 1
    assert ["double" in each.op for each in program.executable.fallbacks] == [True, False]
    for fresh in torch.randn(3, 2, 4, device=device):
        assert_close((fast(fresh), model.total), (twin(fresh), twin.total))


@pytest.mark.parametrize("write", [lambda y: double(y[:, ::2]), lambda y: accumulate(y, y, [])], ids=["gaps", "shared"])
def test_a_write_that_a_copy_would_change_is_a_graph_break(device, write):
    def model(x):
        write(y := x.sin())
        return y.cos()

    x = torch.randn(2, 4, device=device)
    fast, controller = prepared(model, x)
    assert_close(fast(x + 1), model(x + 1))
    assert len(controller.programs) >= 2 and "writes to its arguments" in controller.fallbacks[0].reason


def test_a_factorization_is_compiled_checked_and_saved(device, tmp_path):
    def model(a):
        return torch.linalg.cholesky(a * 2).tanh() + 1

    good = torch.eye(3, device=device) + 0.1
    fast, controller = prepared(model, good, executor=executor_for(device))
    assert controller.fallbacks == [] and controller.programs[0].executable.triton_kernels == 2
    with pytest.raises(torch.linalg.LinAlgError):
        fast(-good)
    nbtune.compile(model, good, strict=True).save(tmp_path / "factor.nbt")
    assert_close(nbtune.load(tmp_path / "factor.nbt", strict=True)(good * 3), model(good * 3))


def _add_one(source, target, size: tl.constexpr):
    places = tl.arange(0, size)
    tl.store(target + places, tl.load(source + places) + 1)


def test_a_users_triton_kernel_is_launched_once_between_graphs(device):
    from triton.runtime.interpreter import InterpretedFunction

    kernel, launches = (triton.jit if device == "cuda" else InterpretedFunction)(_add_one), []
    kernel.add_pre_run_hook(lambda *args, **kwargs: launches.append(1))

    class AddOne(nn.Module):
        def forward(self, x):
            result = torch.empty_like(x)
            kernel[(triton.cdiv(x.numel(), 8),)](x, result, size=8)
            return result.tanh()

    model = nn.Sequential(nn.Linear(4, 4), AddOne(), nn.Linear(4, 4)).to(device).eval()
    x = torch.randn(2, 4, device=device)
    fast, controller = prepared(model, x)
    results = [fast(x), fast(x + 1)]
    assert len(launches) == 2 and gemms(controller) == 2
    assert_close(results, [model(x), model(x + 1)])
    assert [(each.kind, each.op) for each in controller.fallbacks] == [("graph_break", "Triton kernel")]
