"""Generated kernels that stand in for the libraries' backward ops of attention and of convolutions."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nbtune
from compiler.engine.bench import Bench, bench_machine
from compiler.engine.choosing import defaults
from compiler.frontend import controller_of
from compiler.fusion.spec import KernelSpec
from compiler.kernels import registry
from compiler.kernels.candidate import ATEN
from compiler.runtime.launch import Kernel
from compiler.verify.checking import Expectation, run_poisoned
from tests.compiler.engine.support import Formula, assert_same, backward_of, executable_of
from tests.models.support import executor_for

LOWEST = torch.finfo(torch.bfloat16).min


def captured(pair, monkeypatch, kind, model, *inputs):
    """The spec of that kind in the model's plan, with the operands that a real call gives it."""
    seen, run = [], Kernel.__call__

    def spy(kernel, operands, *rest):
        if kernel.spec.kind == kind:
            seen.append((kernel.spec, list(operands)))
        return run(kernel, operands, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Kernel, "__call__", spy)
        pair(model, *inputs, disable=frozenset({"cuda_graph"}))
    return seen[0]


def assert_right(spec, operands, device, **knobs):
    machine = bench_machine(torch.device(device))
    best = next(each for each in registry.suggestions(spec, machine.device) if each != ATEN)
    candidate = best.of(best.variant, **best.knobs | knobs)
    outputs = run_poisoned(Kernel(spec, candidate, machine), operands, machine.torch_device)
    Expectation(spec.graph, operands, machine.torch_device, False).check(outputs)
    return outputs


def window(m, n):
    gap = torch.arange(m)[:, None] - torch.arange(n)
    return (gap >= 0) & (gap < 20)


def padding(m, n):
    return torch.zeros(2, 1, 1, n).masked_fill(torch.arange(n) >= torch.tensor([n, 30]).view(2, 1, 1, 1), LOWEST)


def blind_rows(m, n):
    return torch.randn(2, 2, m, n).masked_fill(torch.arange(m)[:, None] < 70, -torch.inf)


def attending(device, m, n, size=16, shared=2, mask=None, is_causal=False):
    shapes = {"query": (2, m, 2, size), "key": (2, n, shared, size), "value": (2, n, shared, size)}

    def formula(self, *mask):
        operands = (each.transpose(1, 2) for each in (self.query, self.key, self.value))
        return F.scaled_dot_product_attention(*operands, *mask, is_causal=is_causal, enable_gqa=shared < 2)

    model = Formula(formula, **{name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()})
    masks = [] if mask is None else [mask(m, n).to(device)]
    return model.to(device, torch.bfloat16), *(each.bfloat16() if each.is_floating_point() else each for each in masks)


@pytest.mark.parametrize(
    ("case", "knobs"),
    [
        ({"m": 70, "n": 70, "is_causal": True, "shared": 1}, {"block": 32, "step": 16, "warps": 2}),
        ({"m": 5, "n": 77, "size": 24}, {}),
        ({"m": 150, "n": 150, "mask": window}, {}),
        ({"m": 70, "n": 136, "mask": padding}, {"block": 32, "step": 32, "warps": 2}),
        ({"m": 80, "n": 72, "mask": blind_rows}, {}),
    ],
    ids=["causal", "cross", "window", "padding", "blind"],
)
def test_attentions_gradients(pair, monkeypatch, device, case, knobs):
    assert_right(*captured(pair, monkeypatch, "attention_backward", *attending(device, **case)), device, **knobs)


def test_attention_skips_only_the_tiles_that_have_no_weight(pair, monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    spec, operands = captured(pair, monkeypatch, "attention_backward", *attending("cpu", 64, 192, mask=padding))
    key, dot, dots = operands[spec.graph.inputs.index(spec.anchors[0].args["key"])], InterpreterBuilder.create_dot, []
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda *args: dots.append(1) or dot(*args))
    knobs = {"block": 64, "step": 64, "warps": 4}
    assert_right(spec, operands, "cpu", **knobs)
    assert len(dots) == 7 * 2 * (3 + 1)
    key[1, :, -1] = torch.nan  # In eager even a hidden key spoils the queries' gradient.
    assert assert_right(spec, operands, "cpu", **knobs)[0][1].isnan().all()


@pytest.mark.parametrize("backend", ["FLASH", "CUDNN", "EFFICIENT"])
@pytest.mark.gpu
def test_each_backends_logsumexp_is_read_as_it_was_written(pair, monkeypatch, backend):
    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, f"{backend}_ATTENTION")):
        case = attending("cuda", 300, 300, 64, **{"is_causal": True} if backend == "FLASH" else {"mask": window})
        spec, operands = captured(pair, monkeypatch, "attention_backward", *case)
    assert_right(spec, operands, "cuda")
    Bench(spec, torch.device("cuda")).load(registry.suggestions(spec, bench_machine(torch.device("cuda")).device)[1])


CONVOLUTIONS = {
    "plain": (nn.Conv2d(12, 12, 3, padding=1, groups=12), (2, 12, 5, 11)),
    "strided": (nn.Conv2d(8, 8, (2, 3), 2, (0, 2), (1, 2), groups=8, bias=False), (3, 8, 7, 9)),
    "wider than its image": (nn.Conv2d(8, 8, 5, padding=2, groups=8), (1, 8, 2, 2)),
    "volume": (nn.Conv3d(8, 8, 2, padding=(2, 0, 1), groups=8), (1, 8, 3, 3, 4)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_depthwise_convolutions_gradients(pair, monkeypatch, device, name):
    layer, shape = CONVOLUTIONS[name]
    model, x = nn.Sequential(nn.PReLU(), layer).to(device), torch.randn(shape, device=device)
    fast, twin = pair(model, x, executor=executor_for(device), target="sm90")
    assert_same(backward_of(x), fast, twin)
    kernels = executable_of(fast).kernels()
    [use] = [each for each in kernels if each.spec.kind == "filter_gradient"]
    assert device == "cuda" or use.candidate.variant == "filter_strips"
    assert sum("depthwise" in each.spec.label for each in kernels) == (1 if name in ("strided", "volume") else 2)
    spec = KernelSpec.from_json(use.spec.to_json())
    machine = replace(bench_machine(torch.device(device)), interprets=False)
    assert defaults(spec, machine)[0] == ATEN
    Bench(spec, torch.device(device)).load(registry.suggestions(spec, machine.device)[2])
    assert_right(
        *captured(pair, monkeypatch, spec.kind, model, x), device, strip=2, rows=8, columns=8, parts=2, warps=2
    )


DENSE = {
    "plain": (nn.Conv2d(8, 12, 3, padding=1), (2, 8, 5, 7), "convolution"),
    "uneven": (nn.Conv2d(3, 8, (2, 3), 1, (0, 2), (1, 2), bias=False), (2, 3, 4, 6), "convolution"),
    "a row": (nn.Conv1d(8, 4, 4), (2, 8, 9), "convolution"),
    "one tap": (nn.Conv3d(8, 12, 1).bfloat16(), (2, 8, 2, 3, 4), "matmul"),
    "padded past its taps": (nn.Conv2d(8, 8, 1, padding=1), (2, 8, 3, 3), None),
    "strided": (nn.Conv2d(8, 8, 3, 2), (2, 8, 7, 8), None),
    "grouped": (nn.Conv2d(8, 12, 3, groups=2), (2, 8, 4, 4), None),
    "transposed": (nn.ConvTranspose2d(8, 8, 3), (2, 8, 4, 4), None),
}


@pytest.mark.parametrize("name", DENSE)
def test_an_images_gradient_is_a_forward_op_where_it_can_be(pair, device, name):
    layer, shape, kind = DENSE[name]
    dtype = layer.weight.dtype
    model, x = nn.Sequential(nn.PReLU(), layer).to(device, dtype), torch.randn(shape, device=device, dtype=dtype)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fast, twin = pair(model, x, executor=executor_for(device))
        assert_same(backward_of(x), fast, twin, **{"rtol": 2e-2, "atol": 2e-2} if kind == "matmul" else {})
    specs = [step.spec for step in executable_of(fast).plan.steps if step.phase == "backward"]
    assert [each.kind for each in specs if each.kind in ("matmul", "convolution")] == [kind] * bool(kind)
    masks = sorted(each.anchors[0].args["output_mask"] for each in specs if each.kind == "aten")
    assert masks == [[False, True, False], [True, False, False]][: 1 if kind else 2]


def test_a_global_pool_in_channels_last_has_no_fallback(pair, device):
    model = nn.Sequential(nn.PReLU(), nn.AdaptiveAvgPool2d(1)).to(device)
    x = torch.randn(3, 4, 5, 8, device=device).permute(0, 3, 1, 2)
    fast, twin = pair(model, x, executor=executor_for(device))
    assert_same(backward_of(x), fast, twin)
    [program] = controller_of(fast).programs
    assert any("as_strided_scatter" in node.op for node in program.planner.graph.nodes)
    assert not program.executable.fallbacks


def test_without_the_option_the_library_gives_a_depthwise_convolutions_gradients(pair, device):
    layer, shape = nn.Conv2d(12, 12, 3, padding=1, groups=12), (2, 12, 5, 11)
    model, x = nn.Sequential(nn.PReLU(), layer).to(device), torch.randn(shape, device=device)
    fast, twin = pair(model, x, executor=executor_for(device), disable=frozenset({"convolution_backward"}))
    assert_same(backward_of(x), fast, twin)
    assert not any(each.spec.kind == "filter_gradient" for each in executable_of(fast).kernels())


def test_a_scatter_by_strides_that_is_no_gradient_keeps_its_bases_layout(device):
    norm = nn.BatchNorm2d(8).eval().to(device)

    def scattered(x):
        return torch.as_strided_scatter(norm(x), x.new_full((5, 3), 7.0), (5, 3), (9, 2)) * 2

    x = torch.randn(2, 4, 4, 8, device=device).permute(0, 3, 1, 2)
    with torch.no_grad():
        fast = nbtune.compile(scattered, x, strict=True, executor=executor_for(device))
        torch.testing.assert_close(fast(-x), scattered(-x))
    assert fast.report.triton_kernels and not fast.report.calls["eager"]
