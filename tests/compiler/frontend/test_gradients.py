"""People forget `no_grad()` and `eval()`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.compiler.engine.support import gradients
from tests.compiler.frontend.support import prepared


def network(device="cpu"):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.5), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers).to(device).eval()


def test_an_eval_model_runs_compiled_and_gives_eagers_gradients(runs, device, freeze):
    model = network(device)
    twin, x = copy.deepcopy(model), torch.randn(2, 2, 4, 4, device=device)
    fast, controller = prepared(model, x, freeze=freeze)
    fired = []
    model[0].weight.register_hook(fired.append)
    mine, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    runs.clear()
    got, want = fast(mine), twin(theirs)
    assert len(runs) == 1 and controller.notes == []
    model.train()  # The backward pass belongs to the forward that ran.
    got.mul_(2).square().sum().backward()
    want.mul_(2).square().sum().backward()
    assert_close((got, mine.grad, gradients(model)), (want, theirs.grad, gradients(twin)), rtol=1e-4, atol=1e-5)
    assert len(fired) == 1 and model[1].training


def test_second_derivatives_through_repeated_calls(freeze):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).eval(), torch.randn(2, 3, requires_grad=True)
    fast, _ = prepared(model, x, freeze=freeze)

    def curvature(run):
        (slope,) = torch.autograd.grad(run(run(x)).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    assert_close(curvature(fast), curvature(model))


def test_outputs_require_gradients_only_where_eagers_do(runs, freeze):
    layer = nn.Linear(3, 3).eval()

    def model(x):
        y = layer(x)
        return {"y": y, "plain": y.detach() * 2, "best": y.argmax(), "free": x + 1}

    fast, _ = prepared(model, torch.randn(3), freeze=freeze)
    runs.clear()
    result = fast(torch.ones(3))
    assert len(runs) == 1 and [value.requires_grad for value in result.values()] == [True, False, False, False]
    result["y"].sum().backward()
    assert_close(layer.weight.grad, torch.ones(3, 3))


def test_replaced_parameters_get_the_gradients():
    model, x = nn.Linear(3, 2).eval(), torch.ones(3)
    fast, _ = prepared(model, x)
    fast(x)
    model.load_state_dict(nn.Linear(3, 2).state_dict(), assign=True)
    fast(x).sum().backward()
    assert_close(model.weight.grad, torch.ones(2, 3))


def test_a_trainable_tensor_outside_any_module_gets_its_gradient(freeze):
    gain = torch.ones(3, requires_grad=True)
    fast, controller = prepared(lambda x: x * gain, torch.ones(3), freeze=freeze)
    fast(torch.arange(3.0)).sum().backward()
    assert gain.grad.tolist() == [0, 1, 2] and controller.programs and not controller.notes


def test_a_hook_sees_activations_that_have_gradients():
    model, x = network(), torch.randn(2, 2, 4, 4)
    fast, _ = prepared(model, x)
    fast(x)
    seen = []
    model[3].register_forward_hook(lambda module, args, out: seen.append(out))
    total = fast(x).sum()
    assert len(seen) == 1 and torch.autograd.grad(total, seen)[0].any()


def test_a_model_that_differentiates_within_itself(freeze):
    def force(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(x.sin().sum(), x)[0]

    fast, _ = prepared(force, torch.ones(3), freeze=freeze)
    x = torch.randn(3)
    assert_close(fast(x), x.cos())
    with torch.no_grad():
        assert_close(fast(x), x.cos())


@pytest.mark.usefixtures("without_gradients")
def test_train_mode_without_gradients_gives_eagers_results_and_buffer_updates(runs, device, freeze):
    model = network(device).train()
    twin = copy.deepcopy(model)
    fast, controller = prepared(model, torch.randn(4, 2, 4, 4, device=device), freeze=freeze)
    assert any(".eval() would be faster" in note for note in controller.notes)
    runs.clear()
    for step in range(3):
        x, results = torch.randn(4, 2, 4, 4, device=device), []
        for run in (fast, twin):
            torch.manual_seed(step)
            results.append(run(x))
        assert_close(*results, rtol=1e-4, atol=1e-5)
        assert_close(model.state_dict(), twin.state_dict())
    assert len(runs) == 3


@pytest.mark.parametrize("compiled_in_it", [False, True])
def test_inference_mode(runs, device, freeze, compiled_in_it):
    model = network(device)
    with torch.inference_mode(compiled_in_it):
        fast, controller = prepared(model, torch.randn(2, 2, 4, 4, device=device), freeze=freeze)
    runs.clear()
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            x = torch.randn(2, 2, 4, 4, device=device)
            assert_close(fast(x), model(x), rtol=1e-4, atol=1e-5)
    assert len(runs) == 3 and (controller.fallbacks, controller.notes) == ([], [])
