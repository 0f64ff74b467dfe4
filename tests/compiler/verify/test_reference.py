"""The run in higher precision that a model and its eager form are both measured against."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from compiler.support.torch_private import convolve_without_tf32
from compiler.verify import offloading, pieces
from compiler.verify.baseline import Baseline, Trial
from compiler.verify.reference import Upcasting

pytestmark = pytest.mark.usefixtures("without_gradients")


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
    monkeypatch.setattr("compiler.verify.pieces._SCORES", 16)
    q, k = torch.randn(3, 7, 4, 8, device=device).transpose(1, 2).half(), torch.randn(3, 2, 9, 8, device=device).half()
    mask = None if is_causal else torch.randn(3, 1, 7, 9, device=device).half()
    want = functional.scaled_dot_product_attention(
        q.double(), k.double(), k.double(), None if is_causal else mask.double(), is_causal=is_causal, enable_gqa=True
    )
    with Upcasting(torch.float64), torch.autocast(device):
        direct = functional.scaled_dot_product_attention(q, k, k, mask, is_causal=is_causal, enable_gqa=True)
        as_op = torch.ops.nbtune.attention(q, k, k, mask, is_causal, None)
    assert_close((direct, as_op), (want, want), rtol=1e-12, atol=1e-12)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            self.elements = max(self.elements, result.untyped_storage().nbytes() // 8)
        return result


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "model",
    [
        lambda x, weight: functional.linear(x[:, 0], weight),
        lambda x, weight: functional.linear(x[:, 0], weight, weight[:, 0]),
        lambda x, weight: torch.addmm(x[0, 0, 0], x[:, 0], weight.T, alpha=2),
        lambda x, weight: x[:, -1:] @ weight.T,
        lambda x, weight: torch.bmm(x[:, :1], weight.T.expand(3, -1, -1)),
        lambda x, weight: functional.embedding(x[0, 0].abs().long(), weight),
    ],
)
def test_the_reference_never_widens_a_large_weight_whole(model, mode, monkeypatch):
    monkeypatch.setattr(pieces, "_ELEMENTS", 16 * 16)
    x, weight = torch.randn(3, 4, 16), torch.randn(100, 16)
    with mode(), Largest() as largest, Upcasting(torch.float64):
        reference = model(x, weight)
    assert_close(reference, model(x.double(), weight.double()), rtol=1e-12, atol=1e-12)
    assert 0 < largest.elements <= 3 * 100


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("last", [(), (0,), (1,), (0, 1)], ids=str)
def test_the_reference_convolves_in_pieces_and_keeps_eagers_layout(last, window, device, monkeypatch):
    monkeypatch.setattr(pieces, "_UNROLLED", 100)
    operands = [torch.randn(each, device=device) for each in [(3, 10, 7, 7), (8, 10, window, window), 8]]
    for place in last:
        operands[place] = operands[place].to(memory_format=torch.channels_last)
    args = *operands, [1, 1], [2, 2], [2, 2], False, [0, 0], 1
    assert_close(pieces.convolve_in_pieces(*args), torch.convolution(*args), check_stride=True)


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


def test_a_constant_may_be_a_limit_of_the_wider_dtype():
    x = torch.tensor([-torch.inf, 1.0])
    with Upcasting(torch.float64):
        wide = x * 2
        assert wide.maximum(torch.full((), torch.finfo(wide.dtype).min)).tolist() == [torch.finfo(torch.float64).min, 2]


def test_activations_that_are_parked_on_the_host_give_the_same_reference(device, monkeypatch):
    monkeypatch.setattr(offloading, "_LEAST_BYTES", 1)
    monkeypatch.setattr(offloading, "_LEAST_TENSOR_BYTES", 1)

    def graph(x, weight):
        hidden = functional.conv2d(x, weight).relu_()
        return [functional.layer_norm(hidden.mT, [4]).softmax(-1) * hidden.sin()]

    x = torch.randn(2, 4, 4, 4, device=device).to(memory_format=torch.channels_last)
    trial, references, parked = Trial([x, torch.randn(4, 4, 1, 1, device=device)], (), (0, 1)), [], []
    hooks = torch.autograd.graph.saved_tensors_hooks
    spy = lambda pack, unpack: hooks(lambda tensor: parked.append((tensor, pack(tensor))) or parked[-1][1], unpack)  # noqa: E731
    monkeypatch.setattr(torch.autograd.graph, "saved_tensors_hooks", spy)
    for nbytes in (0, 2 * x.double().nbytes):
        baseline = Baseline(graph, trial, [torch.float32])
        baseline._saved_bytes = nbytes
        baseline.compute_reference()
        references.append(baseline._reference)
    assert_close(*references, rtol=1e-12, atol=1e-12)
    copies = [packed[0] for _, packed in parked if isinstance(packed, tuple)]
    assert nbytes <= sum(each.values.nbytes for each in set(copies)) < 1.5 * nbytes
    assert len(set(copies)) < len(copies)


def test_the_reference_is_computed_where_the_hosts_free_memory_is_unknown(monkeypatch):
    monkeypatch.setattr(offloading, "_LEAST_BYTES", 1)
    monkeypatch.delattr("os.sysconf", raising=False)  # As on Windows.
    baseline = Baseline(lambda x: [x.sin()], Trial([torch.randn(8)], (), (0,)), [torch.float32])
    baseline._saved_bytes = 32
    baseline.compute_reference()
    assert baseline.caveat is None
