import copy
import gc
import tomllib
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import nbtune
from compiler.engine.program import Program
from nbtune.backend import FallbackWarning, backend, reports
from tests.autotune.backend.support import compiled, gradients, make_net
from tests.contract.public.test_checkpoints import Checkpointed
from tests.contract.public.test_custom_functions import ACTIVATIONS, Net, ReadsClass, Settings
from tests.nbtune.test_import import run_python


@pytest.fixture
def runs(monkeypatch):
    """The program of each inference call."""
    seen, call = [], Program._run
    monkeypatch.setattr(Program, "_run", lambda self, tensors: seen.append(weakref.ref(self)) or call(self, tensors))
    return seen


def test_by_name_in_a_process_that_never_imports_nbtune(tmp_path):
    (tmp_path / "nbtune-0.dist-info").mkdir()  # As `pip install` leaves it, for a checkout that is not installed.
    project = tomllib.loads((Path(nbtune.__file__).parents[1] / "pyproject.toml").read_text())
    target = project["project"]["entry-points"]["torch_dynamo_backends"]["nbtune"]
    (tmp_path / "nbtune-0.dist-info/METADATA").write_text("Name: nbtune\nVersion: 0\n")
    (tmp_path / "nbtune-0.dist-info/entry_points.txt").write_text(f"[torch_dynamo_backends]\nnbtune = {target}\n")
    code = """
import sys, torch
model, x = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU()).eval(), torch.randn(4, 32)
fast = torch.compile(model, backend="nbtune", options={"executor": "interpreter", "strict": True})
torch.testing.assert_close(fast(x), model(x))
print([report.triton_kernels for report in sys.modules["nbtune.backend"].reports()])
"""
    result = run_python(code, tmp_path)
    assert result.stdout == "[1]\n", result.stderr


def test_an_eval_model_without_no_grad_runs_kernels_and_has_gradients(device, runs):
    net, x = make_net().to(device), torch.randn(4, 32, device=device, requires_grad=True)
    fast = compiled(net, fullgraph=True, executor="interpreter" if device == "cpu" else "auto")
    torch.testing.assert_close(gradients(fast, x), gradients(net, x))
    (report,) = reports()
    assert report.triton_kernels > 0 and not report.fallbacks and not report.notes and report.error < 1e-6
    assert report.model == "Sequential (4x32 float32)" and len(runs) == 2  # The check, and the call.
    assert len(runs[0]().inputs.arguments) == 1  # Neither parameters nor buffers are copied in.


def test_training_follows_eager(device):
    net, x = make_net().train().to(device), torch.randn(8, 32, device=device, requires_grad=True)
    twin, fast = copy.deepcopy(net), compiled(net, executor="interpreter" if device == "cpu" else "auto")
    for _ in range(2):
        torch.testing.assert_close(gradients(fast, x), gradients(twin, x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
    (report,) = reports()
    assert report.triton_kernels > 1 and "compiled for training" in report.notes[0]


@pytest.mark.parametrize("training", [False, True])
def test_a_no_grad_region_stops_gradients_and_no_others(training):
    layers = nn.ModuleList([nn.Linear(4, 4)]).train(training)

    def partly(x):
        with torch.no_grad():
            scale = x.abs().sum()
        return sum(layer(x) for layer in layers[:1]) * scale

    x = torch.randn(4, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled(partly), partly)))
    assert reports()[0].mode == "cpu" and bool(reports()[0].notes) == training and torch.is_grad_enabled()


def test_the_models_own_error_is_raised_and_spoils_no_later_call():
    fast, table = compiled(lambda table, index: table[index] * 2), torch.randn(4, 3)
    with pytest.raises(IndexError):
        fast(table, torch.tensor([9]))
    with torch.inference_mode():
        assert torch.equal(fast(table, torch.tensor([1])), table[[1]] * 2)
    assert torch.equal(fast(table, torch.tensor([2])), table[[2]] * 2)
    assert [report.mode for report in reports()] == ["cpu", "cpu"]


@torch.no_grad()
def test_autocast():
    net, x = make_net(), torch.randn(4, 32)
    fast = compiled(net)
    with torch.autocast("cpu"):
        torch.testing.assert_close(fast(x), net(x), rtol=0.02, atol=0.02)
    torch.testing.assert_close(fast(x), net(x))
    assert [report.mode for report in reports()] == ["cpu", "cpu"]


def test_a_graph_break_and_a_written_input():
    def step(x):
        x.add_(1)
        return x[1:] if x.sum() > 0 else x * 2

    x = torch.ones(4)
    result = compiled(step)(x)
    assert x.tolist() == [2] * 4 and result.data_ptr() == x[1:].data_ptr()
    assert reports()[0].fallbacks[0].kind == "graph_break" and __file__ in reports()[0].fallbacks[0].where


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_weights_that_change_and_models_that_share_a_graph(freeze, device):
    nets, x = [make_net().to(device), make_net().to(device)], torch.randn(4, 32, device=device)
    fasts = [compiled(net, freeze=freeze) for net in nets]
    changes = [
        lambda net: None,
        lambda net: setattr(net[0], "weight", nn.Parameter(torch.randn_like(net[0].weight))),
        lambda net: setattr(net[1], "running_var", net[1].running_var + 1),
    ]
    if not freeze:
        changes += [lambda net: net[0].weight.data.mul_(2), lambda net: setattr(net[0].bias, "data", x[0].clone())]
    for change in changes:
        for net, fast in zip(nets, fasts, strict=True):
            change(net)
            torch.testing.assert_close(fast(x), net(x))
    assert len(reports()) == 2


def test_an_optimisers_step_whose_state_is_no_input():
    nets = [nn.Linear(4, 4, bias=False)]
    nets.append(copy.deepcopy(nets[0]))
    for net, wrap in zip(nets, (compiled, lambda step: step), strict=True):
        step = wrap(torch.optim.Adam(net.parameters(), 0.1).step)
        for number in range(3):
            net.weight.grad = torch.arange(16.0).view(4, 4) - 4.5 * number
            step()
    torch.testing.assert_close(nets[0].weight, nets[1].weight)
    assert {report.mode for report in reports()} == {"cpu"}


def test_a_deleted_model_frees_its_program(runs):
    compiled(make_net())(torch.randn(4, 32))
    gc.collect()
    gc.collect()
    assert runs[0]() is None


@torch.no_grad()
def test_a_config_is_read_and_a_budget_writes_one(tmp_path):
    net, x = make_net(), torch.randn(4, 32)
    theirs, ours = tmp_path / "theirs.json", tmp_path / "ours.json"
    nbtune.autotune(net, x, budget=None, trials=2, config=theirs)
    for options in ({"config": str(theirs)}, {"config": ours, "budget": 1}):
        torch.testing.assert_close(compiled(net, **options)(x), net(x))
    assert [report.config_match for report in reports()] == ["exact", "exact"]
    assert [report.config for report in reports()] == [str(theirs), str(ours)]


def test_a_wrong_program_is_caught(monkeypatch):
    call, x = Program._run, torch.randn(4)
    monkeypatch.setattr(Program, "_run", lambda self, tensors: [y + 1 for y in call(self, tensors)])
    with pytest.raises(nbtune.NbtuneError, match="differs from eager"):
        compiled(lambda x: x.sin())(x)
    with pytest.warns(FallbackWarning, match="runs eagerly: The compiled model differs"):
        assert torch.equal(compiled(lambda x: x.sin(), strict=False)(x), x.sin())


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"options": {"confg": "a"}}, "no option 'confg'. Its options are: config"),
        ({"options": {"config": "absent.json"}}, "absent.json"),
        ({"options": {"executor": "fast"}}, "Unknown executor"),
        ({"mode": "max-autotune"}, "budget"),
    ],
)
def test_a_bad_option_gets_a_short_error(keywords, words):
    with pytest.raises(nbtune.NbtuneError, match=words):
        torch.compile(lambda x: x + 1, backend=backend, **keywords)(torch.ones(2))


@pytest.mark.parametrize(
    "build",
    [lambda: Checkpointed(nn.Dropout()), lambda: Net(ACTIVATIONS["PartlyConstant"])],
    ids=["checkpoint", "function"],
)
def test_a_gradient_penalty_through_what_dynamo_makes_a_subgraph_of(build):
    model, x = build(), torch.randn(4, 8)
    weights = list(model.parameters())

    def penalized(net):
        torch.manual_seed(0)
        loss = net(x).sin().sum()
        [gradient] = torch.autograd.grad(loss, weights[0], create_graph=True)
        return gradient, torch.autograd.grad(loss + gradient.square().sum(), weights)

    fast = torch.compile(model, backend=backend, options={"strict": True})
    torch.testing.assert_close(penalized(fast), penalized(model), rtol=1e-4, atol=1e-4)
    assert reports()[-1].calls == {"compiled": 1, "eager": 0} and reports()[-1].eager_error < 1e-5


@pytest.mark.parametrize(
    "ours", [backend, lambda *args, **kwargs: backend(*args, **kwargs)], ids=["itself", "within another"]
)
def test_a_custom_backward_reads_values_when_it_runs(ours, monkeypatch):
    model, x = Net(lambda x: ReadsClass.apply(x)), torch.randn(4, 8)
    losses = [net(x).sum() for net in (torch.compile(model, backend=ours, options={"strict": True}), model)]
    monkeypatch.setattr(Settings, "scale", 3.0)
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.first.weight) for loss in losses))
    assert reports()[-1].calls == {"compiled": 1, "eager": 0}

    torch.compile(model, backend="eager", fullgraph=True)(x)  # Other backends keep Dynamo's rules.
