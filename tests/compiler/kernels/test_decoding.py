"""The kernels of a decoding step: GEMVs with their norms, and attention that is split over the keys."""

import math

import pytest
import torch
import torch.nn.functional as F

from compiler.engine.planning import Planner
from compiler.engine.settings import Settings
from compiler.ir.device import TARGETS
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate, Choices
from compiler.runtime.launch import Kernel, Machine
from compiler.verify.checking import Expectation, run_poisoned
from compiler.verify.domains import make_operands
from tests.compiler.kernels.machine_code import access_widths, build_for, spills
from tests.plans import gpu_for, plan_of
from tests.support import Compiled, capture, check, expected, problems


def rms_norm(x, gain):
    wide = x.float()
    return gain * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def projections(x, gain, query, key, value):
    x = rms_norm(x, gain)
    return F.linear(x, query) * 0.5, F.linear(x, key), F.linear(x, value).tanh()


def gated(x, gain, gate, up, other):
    x = F.layer_norm(x, gain.shape, gain, gain)
    return F.silu(F.linear(x, gate)) * F.linear(x, up), F.linear(x, other)


def joined(x, gain, first, second, third):
    return torch.cat([F.linear(x, first), F.linear(x, second)], -1).sum(), F.linear(x, first) + F.linear(
        x, second
    ).exp()


def norm_is_returned(x, gain, query, key, value):
    return *projections(x, gain, query, key, value), rms_norm(x, gain)


def row_and_weights(device, width=72, heights=(20, 20, 9), dtype=torch.float16):
    shapes = [(1, 1, width), (width,), *((height, width) for height in heights)]
    return [(torch.randn(shape) / (1 if len(shape) != 2 else 8)).to(device, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("function", "kinds"),
    [(projections, ["gemv"]), (gated, ["gemv"]), (norm_is_returned, ["reduction", "gemv"]), (joined, None)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_rows_norm_and_projections_are_one_kernel_that_copies_no_weight(function, kinds, dtype, device):
    inputs = row_and_weights(device, dtype=dtype)
    compiled = check(function, lambda: [torch.randn_like(inputs[0]), *inputs[1:]], device, weights=range(1, 5))
    assert kinds in (None, [step.spec.kind for step in compiled.executable.plan.steps])
    assert not compiled.executable.prepared_bytes


@pytest.mark.parametrize("knobs", [{"block_k": 32, "block_n": 8}, {"block_k": 64, "block_n": 1, "early": 0}])
def test_a_gemv_in_several_steps_is_right(knobs, device):
    pick = Candidate.of("gemv", **{"warps": 1, "early": 1} | knobs)
    inputs, chooser = row_and_weights(device), lambda key, gpu: Choices(pick=lambda spec: pick)
    compiled = check(gated, lambda: inputs, device, weights=range(1, 5), chooser=chooser)
    assert list(compiled.executable.picks.values()) == [pick]


def test_only_weights_that_nothing_is_writing_are_loaded_before_the_wait():
    def layers(x, first, second, third, given):
        return F.linear(F.linear(F.linear(F.linear(x, first), second), third * 2), given)

    inputs = [torch.randn(1, 64), *(torch.randn(64, 64) for _ in range(4))]
    steps = [step for step in plan_of(layers, inputs, weights=(1, 2, 3)).steps if step.spec.kind == "matmul"]
    pick = Candidate.of("gemv", block_k=64, block_n=4, warps=1, early=1)
    texts = [registry.sources(step.spec, pick, TARGETS["sm90"])[0].text for step in steps]
    assert [text.index("tl.load") < text.index("gdc_wait") for text in texts] == [False, True, False, False]


def attend(query, key, value, mask):
    key, value = (each.repeat_interleave(query.size(1) // each.size(1), 1) for each in (key, value))
    return F.scaled_dot_product_attention(query, key, value, mask)


def cached(device, spans, keys=1100, size=24, heads=(6, 2), dtype=torch.float16):
    """A token's queries, a cache, and a mask that lets each row see one span of it."""
    shapes = [(len(spans), heads[0], 1, size), *[(len(spans), heads[1], keys, size)] * 2]
    places = torch.arange(keys)
    mask = torch.stack([(places >= first) & (places < end) for first, end in spans])[:, None, None]
    return [*(torch.randn(shape).to(device, dtype) for shape in shapes), mask.to(device)]


def split_in(parts, function, inputs, device, **settings):
    variant = "flash_split_tf32x3" if inputs[0].dtype == torch.float32 else "flash_split"
    pick = Candidate.of(variant, block_m=16, block_n=64, warps=4, stages=2, split=parts)
    choices = Choices(pick=lambda spec: pick if spec.kind == "attention" else None)
    compiled = Compiled(function, inputs, device, chooser=lambda key, gpu: choices, **settings)
    compiled.assert_generated()
    assert pick in compiled.executable.picks.values()
    return compiled


@pytest.mark.parametrize("is_additive", [False, True])
def test_attention_on_our_own_cache_reads_only_what_is_filled(is_additive, device):
    def masked(query, key, value, seen):
        bias = query[..., :1] * torch.linspace(0, 1, key.size(2), device=key.device, dtype=key.dtype)
        return attend(query, key, value, bias.masked_fill(~seen, torch.finfo(key.dtype).min) if is_additive else seen)

    compiled = split_in(4, masked, cached(device, [(0, 1100)] * 3), device, owns_cache=True)
    for spans in ([(0, 1), (70, 900), (1030, 1100)], [(0, 300), (5, 1100), (200, 260)]):
        inputs = cached(device, spans)
        wanted = expected(masked, [each.cpu() for each in inputs])
        for row, (first, end) in enumerate(spans):
            for tensor in inputs[1:3]:
                tensor[row, :, : first // 64 * 64] = tensor[row, :, -(-end // 64) * 64 :] = math.nan
        assert not problems([each.cpu() for each in compiled(*inputs)], *wanted)


def test_on_any_other_cache_a_hidden_nan_counts_as_in_eager(device):
    inputs = cached(device, [(0, 40), (0, 700)], dtype=torch.float32)
    compiled = split_in(8, attend, inputs, device)
    inputs[2][0, 0, -1] = math.nan
    [ours] = compiled(*inputs)
    assert ours[0, :3].isnan().all() and not problems([ours.cpu()], *expected(attend, [each.cpu() for each in inputs]))


def test_made_up_operands_suit_attention_with_a_range(device):
    graph, gpu = capture(attend, cached(device, [(0, 9)], keys=300)).graph, gpu_for(device)
    [spec] = [each for each, _ in step_kernels(graph, device) if each.kind == "attention"]
    operands = make_operands(spec, torch.Generator(device).manual_seed(0))
    machine = Machine(operands[0].device, gpu, interprets=device == "cpu")
    kernel = Kernel(spec, registry.suggestions(spec, gpu)[0], machine)
    assert kernel.candidate.variant == "flash_split"
    Expectation(spec.graph, operands, machine.torch_device, False).check(
        run_poisoned(kernel, operands, machine.torch_device)
    )


def step_kernels(graph, device):
    return Planner(graph, device, Settings(owns_cache=True)).plan_for(frozenset()).tunable()


def layer(x, key, value, mask, gain, query, output, gate, up, down):
    heads = F.linear(rms_norm(x, gain), query).view(1, -1, 1, key.size(-1))
    x = x + F.linear(attend(heads, key, value, mask).reshape(1, 1, -1), output)
    normed = rms_norm(x, gain)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


@pytest.mark.parametrize(
    ("width", "inner", "size", "keys"),
    [(576, 1536, 64, 256), pytest.param(4096, 14336, 128, 8192, marks=pytest.mark.slow)],
)
def test_a_real_layers_default_kernels_load_whole_sectors_and_do_not_spill(width, inner, size, keys):
    cache = (1, width // size // (3 if width == 576 else 4), keys, size)
    shapes = [(1, 1, width), cache, cache, (1, 1, 1, keys), (width,), *[(width, width)] * 2]
    shapes += [(inner, width), (inner, width), (width, inner)]
    inputs = [
        torch.empty(shape, dtype=torch.bool if place == 3 else torch.bfloat16) for place, shape in enumerate(shapes)
    ]
    graph, gpu = capture(layer, inputs, weights=range(4, 10)).graph, TARGETS["sm90"]
    specs = [spec for spec, _ in step_kernels(graph, "cpu") if spec.flops]
    picks = [registry.suggestions(spec, gpu)[0] for spec in specs]
    assert [pick.variant for pick in picks] == ["gemv", "flash_split", "gemv", "gemv", "gemv"]
    for spec, pick in zip(specs, picks, strict=True):
        [source] = registry.sources(spec, pick, gpu)
        binary = build_for(source, "sm90")
        assert not spills(binary), pick
        if pick.variant == "gemv":
            assert source.programs >= gpu.processors and max(access_widths(binary, "ld")) == 16


def scaled_by_row(x, codes, scale):
    return F.linear(x, (codes.float() * scale).to(x.dtype))


def scaled_by_group(x, codes, scale):
    return F.linear(x, (codes.view(len(codes), -1, 128).to(x.dtype) * scale[..., None].to(x.dtype)).view(codes.shape))


@pytest.mark.parametrize(("rows", "variant"), [(1, "gemv"), (16, "pointers")])
@pytest.mark.parametrize(
    ("function", "dtype", "groups"), [(scaled_by_row, torch.float8_e4m3fn, 1), (scaled_by_group, torch.int8, 32)]
)
def test_a_narrow_weight_is_never_stored_and_its_kernel_does_not_spill(function, dtype, groups, rows, variant):
    inputs = [torch.empty(rows, 4096).bfloat16(), torch.empty(4096, 4096, dtype=dtype), torch.empty(4096, groups)]
    [(spec, _)], gpu = step_kernels(capture(function, inputs, weights=(1, 2)).graph, "cpu"), TARGETS["sm90"]
    pick = registry.suggestions(spec, gpu)[0]
    [source] = registry.sources(spec, pick, gpu)
    binary = build_for(source, "sm90")
    assert pick.variant == variant and not spills(binary) and source.programs >= 0.9 * gpu.processors
    assert variant != "gemv" or max(access_widths(binary, "ld")) == 16
