"""Each fusion can be turned off by hand."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import nbtune
from compiler.frontend import controller_of
from compiler.fusion import groups
from compiler.ir.options import OPTIONS
from compiler.passes import folding
from compiler.support.errors import UsageError
from tests.models.support import assert_right, executor_for, launches


class Weighted(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.randn(20, 8))

    def forward(self, x):
        self.memory[torch.arange(2, device=x.device)] = x
        return self.memory.amax(0)


def linears(function, count=2, width=32):
    return Weighted(function, *(nn.Linear(width, width) for _ in range(count))), (2, 2, 16, width)


def convolutions(size):
    return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)), (2, 16, size, size)


def rotate(x):
    return x * 0.6 + torch.cat([-x[..., 16:], x[..., :16]], -1) * 0.8


def attend_in_heads(x, project, merge):
    query, key, value = project(x).reshape(2, 16, 3, 2, 10).permute(2, 0, 3, 1, 4).unbind()
    return merge(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


def attend_to_some(x):
    return functional.scaled_dot_product_attention(x[:, :, :65], x, x, x[:1, :1, None, :, 0] > 0)


class Narrow(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-8, 8, (16, 32), dtype=torch.int8))

    def forward(self, x):
        return x @ self.codes.to(x.dtype).T


CASES = {
    "epilogue": lambda: linears(lambda x, layer: layer(x).relu(), 1),
    "pointwise": lambda: linears(lambda x: (x.sin() * 2).softmax(-1), 0),
    "attention": lambda: linears(lambda x: (x @ x.mT / 32).softmax(-1) @ x, 0),
    "rotary": lambda: linears(lambda x: functional.scaled_dot_product_attention(x / 8, rotate(x), x), 0),
    "masked_tiles": lambda: (Weighted(attend_to_some), (1, 1, 260, 16)),
    "merge_projections": lambda: linears(lambda x, query, key: query(x) @ key(x).mT),
    "gated_activation": lambda: linears(lambda x, gate, up: functional.silu(gate(x)) * up(x)),
    "gemv": lambda: (Weighted(lambda x, a, b: (a(x), b(x)), nn.Linear(32, 8), nn.Linear(32, 16)), (1, 32)),
    "narrow_weights": lambda: (Narrow(), (2, 32)),
    "state_in_place": lambda: (Remembering(), (2, 8)),
    "sum_as_gemm": lambda: (Weighted(lambda x: (x[:, :, None] * x[None]).sum(1)), (128, 128)),
    "cat_in_place": lambda: linears(lambda x, a, b, c: torch.cat([a(x).relu(), b(x.sin()).relu()], 2) @ c.weight, 3),
    "scatter_in_place": lambda: linears(lambda x, a: a(x).index_add(0, x[0, 0, 0, :2].gt(0).long(), x).softmax(-1), 1),
    "residual_in_norm": lambda: linears(lambda x, layer: functional.layer_norm(x + layer(x), [32]), 1),
    "aligned_rows": lambda: linears(lambda x, first, second: second(first(x).relu()), width=68),
    "aligned_heads": lambda: (Weighted(attend_in_heads, nn.Linear(20, 60), nn.Linear(20, 20)), (2, 16, 20)),
    "fold_batch_norm": lambda: (nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)), (2, 8, 4, 4)),
    "tf32": lambda: convolutions(4),
    "dead_taps": lambda: convolutions(1),
    "split_reduction": lambda: (Weighted(lambda x: x.amax(-1)), (2, 1 << 16)),
    "short_sorts": lambda: (Weighted(lambda x: x.sort(stable=True).values), (2, 16)),
    "channels_last": lambda: convolutions(4),
    "dependent_launch": lambda: convolutions(4),
    "parallel_branches": lambda: linears(lambda x, a, b: (a(x).softmax(-1) @ x.mT, b(x.sin()).softmax(-1))),
    "cuda_graph": lambda: convolutions(4),
}


FOR_TRAINING = ("rematerialization", "convolution_backward", "whole_step")  # The training tests turn these off.


@pytest.mark.parametrize("name", [name for name in OPTIONS if name not in FOR_TRAINING])
def test_the_answer_is_right_without_each_option(name, device, monkeypatch):
    monkeypatch.setattr(groups, "_DEEP_GEMM", 0)
    monkeypatch.setattr(groups, "_LARGE_GEMM", 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    model, shape = CASES[name]()
    dtype = torch.float32 if name == "tf32" else torch.float16
    model, (example, x) = model.eval().to(device, dtype), torch.randn(2, *shape, device=device, dtype=dtype)
    options = {"freeze": True, "strict": True, "executor": executor_for(device)}
    fast = nbtune.compile(model, example, disable=[name], **options)
    assert_right(fast, model, x)
    assert fast.report.disabled == [name]
    assert [each.op for each in fast.report.fallbacks] == (["aten.sort.stable"] if name == "short_sorts" else [])
    [program] = controller_of(fast).programs
    assert name not in program.executable.options
    assert program.executable.uses_graph == (device == "cuda" and name != "cuda_graph")
    # The case must be one where the option matters. Some matter on certain GPUs only.
    if name not in ("dependent_launch", "cuda_graph", "tf32") and (device == "cuda" or name != "parallel_branches"):
        [program] = controller_of(nbtune.compile(model, example, freeze=True, strict=True)).programs
        assert name in program.executable.options


def test_a_batch_norm_that_is_folded_in_every_call_follows_its_weights(monkeypatch):
    monkeypatch.setattr(folding, "_MANY_ELEMENTS", 0)
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).eval(), torch.randn(2, 4, 8, 8)
    fast = nbtune.compile(model, x, strict=True, executor="interpreter")
    assert "fold_batch_norm" in controller_of(fast).programs[0].executable.options
    model[1].running_var.data *= 3
    model[0].weight.data += 1
    assert_right(fast, model, x)


def test_one_name_needs_no_list():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), torch.randn(4, 8)
    fused, apart = (nbtune.compile(model, x, strict=True, disable=names).report for names in ((), "epilogue"))
    assert (launches(fused), launches(apart), apart.disabled) == (1, 2, ["epilogue"])


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(UsageError, match="'epilog'") as raised:
        nbtune.compile(torch.sin, torch.ones(2), disable=["attention", "epilog"])
    assert ", ".join(OPTIONS) in str(raised.value)


@torch.no_grad()
def test_long_convolutions_on_a_cpu_are_as_accurate_as_eagers():
    model, x = nn.Sequential(nn.Conv2d(1024, 64, 3, padding=1), nn.Conv2d(64, 16, 1)).eval(), torch.randn(2, 1024, 8, 8)
    assert_right(fast := nbtune.compile(model, x, strict=True), model, x)
    assert fast.report.calls == {"compiled": 1, "eager": 0}
