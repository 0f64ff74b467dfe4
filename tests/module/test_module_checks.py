"""The whole-model check, and the errors for what cannot be compiled."""

import copy
import random

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from compiler.accuracy import Upcasting
from compiler.errors import KernelError, UsageError
from compiler.program import Program
from compiler.torch_private import convolve_without_tf32

pytestmark = pytest.mark.usefixtures("without_gradients")


def differs_when_compiled(x):
    return x + (1 if torch.compiler.is_compiling() else 2)


def test_a_wrong_model_is_an_error_when_strict(prepared, freeze):
    with pytest.raises(KernelError, match="differs from eager"):
        prepared(differs_when_compiled, torch.ones(3), freeze=freeze)


def test_a_wrong_model_otherwise_runs_eagerly(prepared, freeze):
    fast, controller = prepared(differs_when_compiled, torch.ones(3), freeze=freeze, strict=False)
    assert fast(torch.ones(3)).tolist() == [3, 3, 3] and controller.programs == []
    assert [(found.kind, found.where.partition(":")[0]) for found in controller.fallbacks] == [("failed", __file__)]


def test_a_wrong_write_to_an_input_is_caught(prepared):
    with pytest.raises(KernelError, match="differs from eager"):
        prepared(lambda x: x.copy_(differs_when_compiled(x)).shape, torch.ones(3))


@pytest.mark.parametrize(("error", "kind"), [(torch.OutOfMemoryError, "unsupported"), (KeyError, "failed")])
def test_a_graph_that_does_not_compile_runs_eagerly(prepared, monkeypatch, freeze, error, kind):
    def fail(*arguments):
        raise error("no")

    monkeypatch.setattr(Program, "__init__", fail)
    fast, controller = prepared(torch.sin, torch.ones(3), freeze=freeze, strict=kind == "unsupported")
    assert_close(fast(torch.ones(3)), torch.ones(3).sin())
    assert [found.kind for found in controller.fallbacks] == [kind]


def test_compiling_leaves_everything_as_it_was(prepared, device, freeze):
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
    assert controller.programs and (model.history, log, random_states()) == ([], {}, states)
    assert_close((model.state_dict(), x), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_reference_makes_eagers_draws(device, dtype):
    def model(x):
        return functional.dropout(x * 2, 0.5) + torch.randn_like(x + 1)

    x = torch.ones(64, 64, device=device, dtype=dtype)
    torch.manual_seed(1)
    eager = model(x)
    torch.manual_seed(1)
    with Upcasting(torch.float64):
        reference = model(x)
    assert reference.dtype == torch.float64
    assert_close(reference.to(dtype), eager)


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_reference_widens_attention_piece_by_piece(monkeypatch, device, is_causal):
    monkeypatch.setattr("compiler.reference._SCORES", 16)
    q, k = torch.randn(3, 7, 4, 8, device=device).transpose(1, 2).half(), torch.randn(3, 2, 9, 8, device=device).half()
    mask = None if is_causal else torch.randn(3, 1, 7, 9, device=device).half()
    want = functional.scaled_dot_product_attention(
        q.double(), k.double(), k.double(), None if is_causal else mask.double(), is_causal=is_causal, enable_gqa=True
    )
    with Upcasting(torch.float64), torch.autocast(device):
        direct = functional.scaled_dot_product_attention(q, k, k, mask, is_causal=is_causal, enable_gqa=True)
        as_op = torch.ops.nbtune.attention(q, k, k, mask, is_causal, None)
    assert_close((direct, as_op), (want, want), rtol=1e-12, atol=1e-12)


def test_the_reference_runs_layers_that_compare_dtypes(device):
    model = nn.Sequential(nn.Tanh(), nn.Conv1d(4, 4, 1), nn.PReLU(), nn.TransformerEncoderLayer(8, 2, 8))
    model, x = model.to(device).eval(), torch.randn(2, 4, 8, device=device)
    with Upcasting(torch.float64):
        reference = model(x)
    assert_close(reference, model.double()(x.double()), rtol=1e-12, atol=1e-12)


def test_the_reference_convolves_without_tf32(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    x, weight = torch.randn(2, 64, 16, 16, device=device), torch.randn(64, 64, 3, 3, device=device)
    got = convolve_without_tf32(x, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    want = functional.conv2d(x.double(), weight.double())
    assert (got - want).norm() < 2e-5 * want.norm()


def test_the_reference_keeps_an_op_with_no_wide_kernel_narrow():
    @torch.library.custom_op("nbtune_test::narrow", mutates_args=())
    def narrow(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32:
            raise RuntimeError("float32 only")
        return x * 2

    with Upcasting(torch.float64):
        assert (narrow(torch.ones(2) + 1) + 1).tolist() == [5, 5]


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
def test_bad_input_gets_a_short_error(prepared, build, inputs, message):
    with pytest.raises(UsageError, match=message) as caught:
        prepared(build(), inputs)
    assert len(str(caught.value).splitlines()) <= 2
    assert isinstance(caught.value.__cause__, RuntimeError) == ("rejects" in message)


@pytest.mark.gpu
@pytest.mark.parametrize(("home", "stray", "mover"), [("cuda", "cpu", "inputs"), ("cpu", "cuda", "model")])
def test_a_model_and_inputs_on_different_devices(prepared, home, stray, mover):
    with pytest.raises(UsageError, match=rf"Move the {mover} with \.to\('cuda:0'\)"):
        prepared(nn.Linear(3, 3).to(home), torch.ones(2, 3, device=stray))
