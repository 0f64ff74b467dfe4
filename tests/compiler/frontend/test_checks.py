"""The whole-model check, and the errors for what cannot be compiled."""

import copy
import random
import site
import sys
import types

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from compiler.capture.aten_tracing import lower
from compiler.engine.program import Program
from compiler.frontend.reachable import Reachable
from compiler.support.errors import KernelError, UnsupportedGraphError, UsageError
from tests.compiler.frontend.support import prepared

pytestmark = pytest.mark.usefixtures("without_gradients")


def differs_when_compiled(x):
    return x + (1 if torch.compiler.is_compiling() else 2)


def test_a_wrong_model_is_an_error_when_strict(freeze):
    with pytest.raises(KernelError, match="differs from eager"):
        prepared(differs_when_compiled, torch.ones(3), freeze=freeze)


def test_a_wrong_model_otherwise_runs_eagerly(freeze):
    fast, controller = prepared(differs_when_compiled, torch.ones(3), freeze=freeze, strict=False)
    assert fast(torch.ones(3)).tolist() == [3, 3, 3] and controller.programs == []
    assert [(found.kind, found.where.partition(":")[0]) for found in controller.fallbacks] == [("failed", __file__)]


def test_a_wrong_write_to_an_input_is_caught():
    with pytest.raises(KernelError, match="differs from eager"):
        prepared(lambda x: x.copy_(differs_when_compiled(x)).shape, torch.ones(3))


def test_a_device_that_has_no_kernels_is_named():
    """As a Mac's `mps` would be."""
    with pytest.raises(UnsupportedGraphError, match="on the meta device, and nbtune compiles for CUDA and the CPU"):
        lower(torch.fx.symbolic_trace(nn.ReLU()), [torch.ones(2, device="meta")])


def test_a_project_in_its_environments_folder_is_no_library(tmp_path, monkeypatch):
    """Windows lists that folder among those of installed packages."""
    monkeypatch.setattr(site, "PREFIXES", [str(tmp_path)])
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path), str(tmp_path / "packages")])
    for folder, is_library in {".": False, "packages": True, "packages_of_mine": False}.items():
        module = types.ModuleType(f"in {folder}")
        module.__file__, module.weight = str(tmp_path / folder / "net.py"), torch.ones(1)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        assert (module.weight in Reachable(eval("lambda: weight", vars(module)))) != is_library


@pytest.mark.parametrize(("error", "kind"), [(torch.OutOfMemoryError, "unsupported"), (KeyError, "failed")])
def test_a_graph_that_does_not_compile_runs_eagerly(monkeypatch, freeze, error, kind):
    def fail(*arguments):
        raise error("no")

    monkeypatch.setattr(Program, "__init__", fail)
    fast, controller = prepared(torch.sin, torch.ones(3), freeze=freeze, strict=kind == "unsupported")
    assert_close(fast(torch.ones(3)), torch.ones(3).sin())
    assert [found.kind for found in controller.fallbacks] == [kind]


def test_compiling_leaves_everything_as_it_was(device, freeze):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.history, self.generator = nn.BatchNorm1d(3), [], torch.Generator()

        def forward(self, x, log):
            self.norm.weight.data.mul_(2)
            self.history.append(x.sum())
            log["noise"] = torch.rand(1, generator=self.generator)
            random.random(), numpy.random.rand()
            return functional.dropout(self.norm(x.mul_(2)))

    def random_states():
        generators = [torch.default_generator, model.generator, *torch.cuda.default_generators[:1]]
        return [g.get_state().tolist() for g in generators], random.getstate(), numpy.random.get_state()[1].tolist()

    model, x, log = Restless().to(device), torch.randn(4, 3, device=device), {}
    tensors, states = copy.deepcopy((model.state_dict(), x)), random_states()
    _, controller = prepared(model, x, log, freeze=freeze)
    assert "during its first call" in controller.notes[0] and (model.history, log, random_states()) == ([], {}, states)
    assert_close((model.state_dict(), x), tensors, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("build", "inputs", "message"),
    [
        (lambda: "text", torch.ones(3), "of type str. Pass a torch.nn.Module"),
        (lambda: nn.Identity, torch.ones(3), "Pass an instance"),
        (lambda: torch.jit.trace(nn.Linear(3, 3), torch.ones(3)), torch.ones(3), "Pass the original module"),
        (lambda: nn.LazyLinear(3), torch.ones(3), "Call it once"),
        (lambda: nn.Linear(3, 3), torch.ones(2, 5), r"rejects these inputs \(float32\[2, 5\]\).*multiplied"),
        (lambda: nn.Linear(3, 3), torch.ones(3, device="meta"), "on cpu but an input is on meta"),
    ],
)
def test_bad_input_gets_a_short_error(build, inputs, message):
    with pytest.raises(UsageError, match=message) as caught:
        prepared(build(), inputs)
    assert len(str(caught.value).splitlines()) <= 2
    assert isinstance(caught.value.__cause__, RuntimeError) == ("rejects" in message)


@pytest.mark.gpu
@pytest.mark.parametrize(("home", "stray", "mover"), [("cuda", "cpu", "inputs"), ("cpu", "cuda", "model")])
def test_a_model_and_inputs_on_different_devices(home, stray, mover):
    with pytest.raises(UsageError, match=rf"Move the {mover} with \.to\('cuda:0'\)"):
        prepared(nn.Linear(3, 3).to(home), torch.ones(2, 3, device=stray))
