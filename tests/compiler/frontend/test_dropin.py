"""The compiled module stands wherever the original did."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from compiler.engine.settings import Settings
from compiler.frontend import compile_model, controller_of
from tests.compiler.frontend.support import prepared

pytestmark = pytest.mark.usefixtures("without_gradients")


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)
        self.eval()

    def forward(self, x, gain=2):
        return self.layer(x).tanh() * gain

    def twice(self, x):
        return self(self(x))


X = torch.linspace(-1, 1, 6).view(2, 3)


def test_it_is_the_same_kind_of_module_with_the_same_state(runs, freeze):
    model = Net(3)
    fast, controller = prepared(model, X, freeze=freeze)
    assert isinstance(fast, Net) and type(fast).__name__ == "Net" and repr(fast) == repr(model)
    assert list(fast.state_dict()) == list(model.state_dict()) and fast.layer.weight is model.layer.weight
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    controller.report = "the report"
    assert fast.report == "the report" and not hasattr(model, "report")
    runs.clear()
    assert_close(fast.twice(X), model.twice(X))
    assert len(runs) == 2
    assert fast.train() is fast and model.training


def test_a_pickle_is_the_plain_model():
    fast, _ = prepared(Net(3), X)
    data = pickle.dumps(fast)
    assert b"compiler" not in data.replace(__name__.encode(), b"") and type(pickle.loads(data)) is Net
    assert_close(pickle.loads(data)(X), fast(X))


def test_a_deep_copy_is_compiled_and_has_its_own_weights(runs, freeze):
    fast, controller = prepared(Net(3), X, freeze=freeze)
    told = []
    controller.on_copied = lambda twin, compiled=controller.on_copied: told.append(twin) or compiled(twin)
    twin = copy.deepcopy(fast)
    twin.layer.weight.zero_()
    assert_close(twin(X), twin.layer.bias.tanh().expand(2, 3) * 2)
    assert told == [controller_of(twin)] and len(told[0].programs) == 1 and fast.layer.weight.any()


def test_a_slice_runs_only_its_layers():
    fast, _ = prepared(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)).eval(), X)
    assert fast[:1](X).shape == (2, 5)


def test_functions_methods_and_other_callables(runs, freeze):
    model = Net(3)
    for function in (model.twice, lambda x: model(x) + 1, functools.partial(model, gain=3), torch.sin):
        fast, controller = prepared(function, X, freeze=freeze)
        runs.clear()
        assert_close(fast(X + 1), function(X + 1))
        assert len(runs) == 1 and controller.notes == []


def test_a_forward_set_on_the_instance_is_compiled(runs):
    model = Net(3)
    model.forward = lambda x: Net.forward(model, x) + 1
    fast, _ = prepared(model, X)
    assert_close(fast(X), model(X))
    assert len(runs) == 2


def test_the_models_own_pre_hook_shapes_the_example(runs, freeze):
    model = Net(3)
    model.register_forward_pre_hook(lambda module, args: (args[0].view(2, 3),))
    fast, _ = prepared(model, X.flatten(), freeze=freeze)
    assert_close(fast(X.flatten()), model(X.flatten()))
    assert len(runs) == 2 and "forward" not in vars(model)


def test_a_compiled_model_is_unwrapped():
    model, settings = Net(3), Settings()
    once = compile_model(model, settings)
    for wrapped in (once, torch.compile(model, backend="eager"), torch.compile(once, backend="eager")):
        assert controller_of(compile_model(wrapped, settings)).model is model
    assert controller_of(compile_model(torch.compile(model.twice, backend="eager"), settings)).model == model.twice


def test_a_compiled_part_is_traced_through_by_its_parent(runs, freeze):
    part, _ = prepared(Net(3), X, freeze=freeze)
    model = nn.Sequential(part, nn.ReLU()).eval()
    fast, controller = prepared(model, X, freeze=freeze)
    assert_close(fast(X), model(X))
    assert (len(controller.programs), controller.fallbacks, controller.notes) == (1, [], [])


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_sees_the_eager_model(runs, freeze, strict):
    model = Net(3)
    fast, _ = prepared(model, X, freeze=freeze)
    runs.clear()
    exported = torch.export.export(nn.Sequential(fast), (X,), strict=strict).module()
    assert_close(exported(X + 1), model(X + 1))
    assert runs == []


def test_vmap_sees_the_eager_model(freeze):
    model = Net(3)
    fast, _ = prepared(model, X[0], freeze=freeze)
    assert_close(torch.vmap(fast)(X), model(X))


@pytest.mark.parametrize("hooked", [False, True])
def test_refresh_takes_in_new_weights_without_compiling(device, hooked):
    model, x = Net(3).to(device), X.to(device)
    if hooked:
        model.layer.register_forward_hook(lambda module, args, out: out + 1)
    fast, controller = prepared(model, x, freeze=True)
    programs = controller.programs
    for assign in (False, True):
        model.load_state_dict(Net(3).to(device).state_dict(), assign=assign)
        fast.refresh()
        assert_close(fast(x), model(x))
    assert controller.programs == programs


def test_refresh_takes_in_a_tensor_that_is_a_plain_attribute(freeze):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.gains[0].exp() + self.shift

    model = Scaled().eval()
    model.gains, model.shift = [torch.randn(3)], torch.randn(3)
    fast, _ = prepared(model, X, freeze=freeze)
    model.gains, model.shift = [torch.randn(3)], torch.randn(3)
    fast.refresh()
    assert_close(fast(X), model(X))


def test_refresh_compiles_again_after_a_change_of_shape():
    model = Net(3)
    fast, controller = prepared(model, X, freeze=True)
    model.layer = nn.Linear(3, 7)
    fast.refresh()
    assert_close(fast(X), model(X))
    assert len(controller.programs) == 1
