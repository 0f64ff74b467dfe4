"""Attention over long sequences: skipped tiles, grouped keys, computed biases, wide heads and split float32."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from compiler.ir.aten import run_graph
from compiler.ir.attention_op import EMPTY, FULL, MIXED
from compiler.kernels import registry
from compiler.kernels.candidate import Candidate, Choices
from compiler.runtime.arena import last_uses
from compiler.runtime.launch import Kernel, Machine
from compiler.runtime.runner import run_steps
from compiler.verify.checking import Expectation, run_poisoned
from compiler.verify.domains import make_operands
from tests.plans import gpu_for, plan_of
from tests.support import Compiled, check, expected, problems

QUERIES, KEYS = 130, 300
attend = F.scaled_dot_product_attention


def heads(device, dtype=torch.float16, queries=QUERIES, keys=KEYS, size=16, counts=(4, 2, 2)):
    """As a projection leaves them: a token's heads lie side by side."""
    lengths = zip((queries, keys, keys), counts, strict=True)
    return [torch.randn(1, length, count, size).to(device, dtype).transpose(1, 2) for length, count in lengths]


def grouped(query, key, value, mask=None, **options):
    key, value = (each.repeat_interleave(query.size(1) // each.size(1), 1) for each in (key, value))
    return attend(query, key, value, mask, **options)


def forced(variant, device, **knobs):
    if variant == "flash_tma" and gpu_for(device).capability < 90:
        pytest.skip("TMA needs Hopper")
    pick = Candidate.of(variant, **{"block_m": 64, "block_n": 64, "warps": 4, "stages": 3} | knobs)
    return pick, lambda key, gpu: Choices(pick=lambda spec: pick if spec.kind == "attention" else None)


def compiled_as(variant, function, inputs, device, **knobs):
    pick, chooser = forced(variant, device, **knobs)
    compiled = Compiled(function, inputs, device, chooser=chooser)
    compiled.assert_generated()
    assert pick in compiled.executable.picks.values()
    return compiled


def assert_right(compiled, function, inputs):
    """Eager runs on the CPU, since the GPU's backends differ among themselves on rows that see nothing."""
    ours = [output.cpu() for output in compiled(*inputs)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert not problems(ours, *expected(function, [each.cpu() for each in inputs]))


def attention_specs(plan):
    return [step.spec for step in plan.steps if step.spec.kind == "attention"]


def patterns(device):
    rows, columns = torch.arange(QUERIES, device=device)[:, None], torch.arange(KEYS, device=device)
    return {
        "window": (rows - columns).abs() <= 40,
        "holes": ((columns < 64) | (columns >= 250)) & (rows >= 0),
        "empty rows": (columns < 200) & (rows > 70),
    }


def additive(seen, dtype, hidden):
    return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, hidden)


def test_one_plan_serves_any_boolean_mask(device):
    first, *others = patterns(device).values()
    compiled = compiled_as("flash_tma", grouped, [*heads(device), first], device)
    for mask in (*others, torch.zeros_like(first)):
        assert_right(compiled, grouped, [*heads(device), mask])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_additive_masks_keep_their_meaning(dtype, device):
    lowest, seen = torch.finfo(dtype).min, patterns(device)
    inputs = heads(device, dtype)
    compiled = compiled_as("flash_tma", grouped, [*inputs, additive(seen["window"], dtype, lowest)], device)
    odd = additive(seen["holes"], dtype, -math.inf)
    odd[3, 100], odd[70, 150], odd[71, 200], odd[129] = math.nan, math.inf, -1.5, -math.inf
    for mask in (additive(seen["empty rows"], dtype, lowest), odd):
        assert_right(compiled, grouped, [*inputs, mask])


@pytest.mark.parametrize("mask_type", [torch.bool, torch.float16])
def test_a_hidden_key_counts_wherever_it_does_in_eager(mask_type, device):
    seen = torch.arange(KEYS, device=device)[None] < 100
    mask = seen if mask_type == torch.bool else additive(seen, mask_type, torch.finfo(mask_type).min)

    def make():
        return heads(device, queries=65, counts=(1, 1, 1))

    compiled = compiled_as("flash", attend, [*make(), mask], device, block_m=32, block_n=32)
    for operand, number in ((1, math.nan), (2, math.inf), (1, 60_000)):
        inputs = make()
        inputs[0][..., 5] = 8
        inputs[operand][0, 0, 200, 5] = number
        assert_right(compiled, attend, [*inputs, mask])


def test_layers_share_one_list_of_tiles():
    def layers(query, key, value, mask):
        return grouped(grouped(query, key, value, mask), value, key, mask)

    inputs = [*heads("cpu"), patterns("cpu")["holes"]]
    plan = plan_of(layers, inputs)
    sorting = [step for step in plan.steps if step.spec.outputs[0].dtype == torch.int64]
    assert len(sorting) == 3 and len(attention_specs(plan)) == 2
    buffers, wanted = dict(enumerate(inputs)), sorting[-1].outputs[0]
    run_steps(sorting, last_uses(sorting, {wanted}), buffers, lambda step, given: run_graph(step.spec.graph, given))
    kinds_and_places = [divmod(code, 5) for code in buffers[wanted].view(3, 5)[0].tolist()]
    assert kinds_and_places == [(FULL, 0), (MIXED, 3), (MIXED, 4), (EMPTY, 1), (EMPTY, 2)]


def test_computed_keys_and_their_norms_take_one_kernel():
    def rotated(query, key, value, mask):
        return grouped(query, key * key.cos() + key.flip(-1) * key.sin(), value, mask)

    plan = plan_of(rotated, [*heads("cpu"), patterns("cpu")["holes"]])
    [label] = [step.spec.label for step in plan.steps if "cos" in step.spec.label]
    assert "norm" in label


def test_an_empty_tile_is_not_visited_and_a_full_one_reads_no_mask(device):
    [spec] = attention_specs(plan_of(grouped, [*heads(device), patterns(device)["window"]]))
    operands, gpu = make_operands(spec, torch.Generator(device)), gpu_for(device)
    place = operands[0].device
    expectation, args = Expectation(spec.graph, operands, place, False), spec.anchors[0].args
    order, mask = (operands[spec.graph.inputs.index(args[name])] for name in ("tile_order", "mask"))
    assert (order[0] // 5).tolist() == [FULL, FULL, MIXED, EMPTY, EMPTY]
    mask[:, :128], mask[:, 192:] = False, True
    kernel = Kernel(spec, forced("flash", device)[0], Machine(place, gpu, interprets=device == "cpu"))
    expectation.check(run_poisoned(kernel, operands, place))


def test_a_short_sequence_gains_no_launch():
    assert len(plan_of(grouped, [*heads("cpu", keys=256), torch.ones(QUERIES, 256, dtype=torch.bool)]).steps) == 1


@pytest.mark.parametrize(
    ("variant", "queries", "knobs"),
    [("flash_tma", 400, {"block_m": 128}), ("flash", 200, {"block_n": 128, "stages": 2})],
)
def test_causal(variant, queries, knobs, device):
    def causal(*inputs):
        return grouped(*inputs, is_causal=True)

    inputs = heads(device, queries=queries, size=40, counts=(2, 1, 1))
    assert_right(compiled_as(variant, causal, inputs, device, **knobs), causal, inputs)


def test_repeated_keys_are_shared():
    [spec] = attention_specs(plan_of(grouped, heads("cpu")))
    assert [spec.anchors[0].args[name].shape[1] for name in ("query", "key", "value")] == [4, 2, 2]
    [tiled] = attention_specs(
        plan_of(lambda q, k, v: attend(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)), heads("cpu"))
    )
    assert tiled.anchors[0].args["key"].shape[1] == 4


def by_hand(query, key, value, bias):
    key, value = (each.repeat_interleave(2, 1) for each in (key, value))
    return (query @ key.mT * 0.25 + bias).softmax(-1) @ value


@pytest.mark.parametrize("attention", [grouped, by_hand])
def test_a_large_bias_is_computed_from_its_parts(attention, device, monkeypatch):
    def layers(query, key, value, slopes, distances, padding):
        bias = slopes * distances + padding
        return attention(attention(query, key, value, bias), key, value, bias)

    def stores_bias(plan):
        return any(buffer.numel == 4 * 65 * KEYS for buffer in plan.buffers)

    terms = [torch.randn(shape).half().to(device) for shape in ((4, 1, 1), (65, KEYS), (1, 1, 1, KEYS))]
    inputs = [*heads(device, queries=65), *terms]
    assert stores_bias(plan_of(layers, inputs))
    monkeypatch.setattr("compiler.fusion.attention.CACHED_BYTES", 0)
    compiled = compiled_as("flash_tma", layers, inputs, device)
    assert not stores_bias(compiled.executable.plan)
    assert_right(compiled, layers, inputs)


def test_alibi_is_never_stored():
    def alibi(query, key, value, slopes):
        places = torch.arange(2048)
        return grouped(query, key, value, (-slopes * (places[:, None] - places).abs()).half())

    plan = plan_of(alibi, [*heads("cpu", queries=2048, keys=2048), torch.rand(4, 1, 1)], weights=[3])
    assert max(buffer.numel for buffer in plan.buffers) < 2048 * 2048


@pytest.mark.parametrize(("variant", "size"), [("flash_tma", 512), ("flash", 328)])
def test_wide_heads(variant, size, device):
    inputs = heads(device, queries=70, keys=260, size=size, counts=(1, 1, 1))
    assert_right(compiled_as(variant, attend, inputs, device, block_n=32, stages=1), attend, inputs)


@pytest.fixture
def truncating_dot(monkeypatch):
    """The interpreter multiplies in float32. Tensor cores ignore the last 13 bits."""
    from triton.runtime import interpreter

    dot = interpreter.InterpreterBuilder.create_dot

    def truncating(self, left, right, *rest):
        cut = [replace(each, data=(each.data.view("int32") & -8192).view("float32")) for each in (left, right)]
        return dot(self, *cut, *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", truncating)


def test_split_float32_is_right_over_its_whole_range(truncating_dot, device):
    def make():
        return heads(device, torch.float32, queries=40, keys=70, size=40, counts=(1, 1, 1))

    compiled = compiled_as("flash_tf32x3", attend, make(), device, block_n=32, stages=2)
    for scales in ((1, 1, 1), (1e36, 1e-36, 1e-35), (1e-36, 1e36, 1e36)):
        assert_right(compiled, attend, [each * scale for each, scale in zip(make(), scales, strict=True)])
    query, key, value = inputs = make()
    query[..., 0] = query[..., 0].abs() * 1e4
    key[..., 0] *= 1e-4
    key[0, 0, 9, 0], query[0, 0, 7, 3] = -math.inf, math.nan
    value[0, 0, 1, 2], value[0, 0, 40, 3], value[0, 0, 5, 4] = math.inf, -math.inf, math.nan
    assert_right(compiled, attend, inputs)
    query, key, value = inputs = make()
    value[0, 0, 3] = torch.finfo(torch.float32).max
    assert_right(compiled, attend, inputs)


def test_very_long_masked_float32(device):
    def make():
        return [*heads(device, torch.float32, 65, 2100, counts=(1, 1, 1)), torch.arange(2100, device=device)[None] < 90]

    pick, chooser = forced("flash_tf32x3", device, block_n=32)
    assert pick in check(attend, make, device, chooser=chooser).executable.picks.values()


def test_the_library_is_an_early_candidate_where_nothing_is_masked():
    [spec] = attention_specs(plan_of(attend, heads("cpu", queries=2048, keys=2048, size=64, counts=(8, 8, 8))))
    assert {"aten", "flash_tma"} <= {each.variant for each in registry.suggestions(spec, gpu_for("cpu"))[:3]}


@pytest.mark.parametrize(("size", "block_m"), [(64, 64), (40, 128)])
def test_heads_that_end_within_a_sector_share_each_load_among_more_queries(size, block_m):
    [spec] = attention_specs(plan_of(attend, heads("cpu", queries=8192, keys=8192, size=size, counts=(8, 8, 8))))
    best = next(each for each in registry.suggestions(spec, gpu_for("cpu")) if each.variant == "flash_tma")
    assert best.knobs["block_m"] == block_m
