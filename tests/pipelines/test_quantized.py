"""Models that torchao has quantized, and other tensor subclasses."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import nbtune
from compiler.frontend import controller_of
from compiler.fusion.spec import KernelSpec
from compiler.ir.device import target_device
from compiler.kernels import registry
from compiler.runtime.launch import Kernel
from compiler.verify.checking import Expectation
from compiler.verify.domains import make_operands
from tests.models.support import executor_for
from tests.pipelines.language_models import decoder, prompts

ao = pytest.importorskip("torchao.quantization")

CONFIGS = {
    "int8": lambda: ao.Int8WeightOnlyConfig(),
    "int8 in groups": lambda: ao.IntxWeightOnlyConfig(torch.int8, ao.PerGroup(8)),
    "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(8)),
    "float8": lambda: ao.Float8WeightOnlyConfig(),
    "int8 activations": lambda: ao.Int8DynamicActivationInt8WeightConfig(),
}
ON_GPU = {
    "float8 activations": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    "packed int4": lambda: ao.Int4WeightOnlyConfig(group_size=32, int4_packing_format="tile_packed_to_4d"),
}


def quantized(name, device, sizes=(72, 136, 40), seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(*sizes[:2]), nn.GELU(), nn.Linear(*sizes[1:])).eval().to(device, dtype)
    ao.quantize_(model, (CONFIGS | ON_GPU)[name]())
    return model


def assert_same(got, wanted):
    """Within three roundings of bfloat16, far inside what quantizing itself costs."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert (got.float() - wanted.float()).norm() < 3 * 2**-8 * wanted.float().norm()


@pytest.mark.parametrize("rows", [1, 20, 80])
@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_it_gives_eagers_answer_and_its_weights_stay_narrow(device, name, rows):
    model, (example, x) = quantized(name, device), torch.randn(2, rows, 72, device=device, dtype=torch.bfloat16)
    fast = nbtune.compile(model, example, freeze=True, strict=True, executor=executor_for(device), target="sm90")
    assert_same(fast(x), model(x))
    report = fast.report
    assert report.calls == {"compiled": 1, "eager": 0} and report.triton_kernels
    assert report.prepared_bytes < 1.2 * (72 * 136 + 136 * 40)
    if "activations" not in name:
        assert not report.fallbacks and (report.triton_kernels + report.library_calls == 2) == (rows < 80)


@pytest.mark.parametrize("name", ["int8", "float8", "int8 activations"])
@torch.no_grad()
def test_it_is_saved_narrow_and_loaded(device, name, tmp_path):
    model, x = quantized(name, device, (256, 256, 256)), torch.randn(24, 256, device=device, dtype=torch.bfloat16)
    nbtune.compile(model, x, strict=True).save(path := tmp_path / "net.nbt")
    assert path.stat().st_size < 1.3 * 2 * 256 * 256
    assert_same(nbtune.load(path, strict=True)(x), model(x))


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_new_weights_and_new_sizes_are_followed(device, freeze):
    model, other = (
        quantized("float8", device, dtype=torch.float32),
        quantized("float8", device, seed=1, dtype=torch.float32),
    )
    fast = nbtune.compile(model, x := torch.randn(4, 72, device=device), freeze=freeze, strict=True, compile_after=0)
    changes = (
        lambda: None,
        lambda: model[0].weight.copy_(other[0].weight),
        lambda: model[2].weight.scale.mul_(2),
        lambda: setattr(model[2].weight, "scale", model[2].weight.scale * 3),
        lambda: model.load_state_dict(copy.deepcopy(other.state_dict()), assign=True),
    )
    for change in changes:
        change()
        assert_close([fast(x), fast(x)], [model(x)] * 2)
    for rows in (3, 5, 7):
        assert_close(fast(x := torch.randn(rows, 72, device=device)), model(x))
    assert fast.report.calls["eager"] == 0


def test_a_quantized_language_model_generates_in_compiled_steps(device):
    model, prompt = decoder("llama").eval().to(device), prompts(device)
    ao.quantize_(model, ao.Int8WeightOnlyConfig())
    fast = nbtune.compile(model, strict=True)
    assert torch.equal(*(each.generate(**prompt, max_new_tokens=4) for each in (fast, model)))
    assert fast.report.calls == {"compiled": 4, "eager": 0}


@pytest.mark.parametrize("name", ["int8", "float8", "int4"])
@torch.no_grad()
def test_the_tuner_can_check_such_a_kernel_on_made_up_operands(name):
    model, x = quantized(name, "cpu"), torch.randn(2, 72, dtype=torch.bfloat16)
    [program] = controller_of(nbtune.compile(model, x, freeze=True, strict=True, executor="interpreter")).programs
    spec = KernelSpec.from_json(program.executable.plan.call_steps[0].spec.to_json())
    operands, machine = make_operands(spec, torch.Generator()), program.machine
    expected = Expectation(spec.graph, operands, machine.torch_device, False)
    variants = {each.variant: each for each in reversed(registry.suggestions(spec, machine.device))}
    assert spec.widens_weights and variants.keys() == {"gemv", "pointers", "library", "aten"}
    for candidate in variants.values():
        expected.check(Kernel(spec, candidate, machine)(operands))
    assert (list(registry.spaces(spec, target_device("sm80"))) == ["aten"]) == (name == "float8")


def test_a_cast_to_float8_rounds_and_overflows_as_torchs(device):
    def narrowed(x):
        return (x * 2).to(torch.float8_e4m3fn).float() + 1

    x = torch.tensor([0.0, 2**-11, 0.53, -0.53125, 224, 232, 233, -1e3, torch.inf, torch.nan], device=device)
    fast = nbtune.compile(narrowed, x, strict=True, executor=executor_for(device), target="sm90")
    assert_close(fast(x), narrowed(x), equal_nan=True, rtol=0, atol=0)
    assert fast.report.triton_kernels == 1 and not fast.report.fallbacks


def test_a_product_of_float8_matrices_has_a_reference():
    def product(x, weight, scale):
        narrow = x.to(torch.float8_e4m3fn)
        return torch._scaled_mm(narrow, weight.T, scale, scale, out_dtype=torch.bfloat16)

    inputs = torch.randn(16, 32).bfloat16(), torch.randn(16, 32).to(torch.float8_e4m3fn), torch.tensor(0.5)
    fast = nbtune.compile(product, inputs, strict=True, executor="interpreter")
    assert torch.equal(fast(*inputs), product(*inputs)) and 0 < fast.report.eager_error < 2**-8


def test_an_adapter_trains_through_a_quantized_layer(device):
    model = nn.Sequential(nn.Linear(72, 72).to(device), quantized("int8", device, dtype=torch.float32)).train()
    twin, x = copy.deepcopy(model), torch.randn(4, 72, device=device)
    fast = nbtune.compile(model, x, strict=True)
    for each in (fast, twin):
        each(x).square().sum().backward()
    assert_close(model[0].weight.grad, twin[0].weight.grad)
    assert fast.report.calls == {"compiled": 1, "eager": 0}


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_any_traceable_subclass_may_be_taken_and_returned(device, freeze):
    def pair():
        return TwoTensor(torch.randn(4, 8, device=device), torch.randn(4, 8, device=device))

    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval().to(device)
    fast = nbtune.compile(model, pair(), freeze=freeze, strict=True, executor=executor_for(device))
    for x in (pair(), pair(), pair()):
        got, wanted = fast(x), model(x)
        assert type(got) is TwoTensor
        assert_close([got.a, got.b], [wanted.a, wanted.b])
    assert fast.report.calls == {"compiled": 3, "eager": 0} and controller_of(fast).plans[0].triton_kernels


@pytest.mark.parametrize("freeze", [False, True])
def test_a_subclass_that_needs_a_gradient_gets_it(freeze):
    model, x = nn.Linear(8, 8, bias=False).eval(), torch.randn(4, 8)
    model.weight = nn.Parameter(TwoTensor(torch.randn(8, 8), torch.randn(8, 8)))
    with torch.no_grad():
        fast = nbtune.compile(model, x, freeze=freeze)
        fast(x)
    got, wanted = (torch.autograd.grad(each(x).sum(), model.weight)[0] for each in (fast, model))
    assert_close([got.a, got.b], [wanted.a, wanted.b])


class Opaque(torch.Tensor):
    """It has no `__tensor_flatten__`."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*(each.inner if isinstance(each, cls) else each for each in args), **(kwargs or {}))


@torch.no_grad()
def test_one_that_cannot_be_traced_costs_only_its_own_op(device):
    weight, x = Opaque(torch.randn(8, 8, device=device)), torch.randn(4, 8, device=device)

    def model(x):
        hidden = x.sin() + 1
        hidden = torch.mm(hidden, weight)
        return hidden.cos() * 2

    fast = nbtune.compile(model, strict=True, executor=executor_for(device))
    assert_close([fast(x), fast(x)], [model(x)] * 2)
    assert {"sin + add", "cos + mul"} <= {kernel.label for kernel in fast.report.kernels}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_GPU)
@torch.no_grad()
def test_formats_that_need_a_gpu(name, tmp_path):
    model, x = quantized(name, "cuda", (1024,) * 3), torch.randn(32, 1024, device="cuda", dtype=torch.bfloat16)
    (fast := nbtune.compile(model, x, freeze=True, strict=True)).save(path := tmp_path / "net.nbt")
    for each in (fast, nbtune.load(path, strict=True)):
        assert_same(each(x), model(x))
    assert fast.report.calls == {"compiled": 1, "eager": 0} and fast.report.prepared_bytes < 1 << 20


@pytest.mark.parametrize("rows", [3, 24])
def test_a_product_of_int8_as_torchao_writes_it_for_a_gpu(device, rows):
    from torch._higher_order_ops.out_dtype import out_dtype

    if device == "cuda" and rows <= 16:
        pytest.skip("eager refuses so few rows on a GPU")

    def product(a, b):
        return out_dtype(torch.ops.aten.mm.default, torch.int32, a, b) * 2

    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8, device=device) for shape in ((rows, 32), (16, 32)))
    fast = nbtune.compile(product, strict=True)
    assert torch.equal(fast(a, b.t()).cpu(), a.cpu().int() @ b.cpu().int().t() * 2)
    assert fast.report.calls == {"compiled": 1, "eager": 0}
