"""Long attention with a bias that is gathered from a table, and with masks that are applied by hand."""

import math

import pytest
import torch
import torch.nn.functional as F

from compiler.ir.aten import run_graph
from compiler.ir.attention_op import EMPTY, FULL, MIXED
from compiler.ir.device import TARGETS
from compiler.kernels import registry
from compiler.runtime.arena import last_uses
from compiler.runtime.runner import run_steps
from compiler.verify.domains import make_operands
from tests.compiler.kernels.machine_code import access_widths, build_for, spills
from tests.compiler.kernels.test_attention import (
    KEYS,
    QUERIES,
    additive,
    assert_right,
    attend,
    attention_specs,
    compiled_as,
    heads,
    patterns,
)
from tests.plans import plan_of
from tests.support import Compiled


@pytest.fixture
def small_cache(monkeypatch):
    """Makes a bias that the interpreter can handle count as large."""
    for name in ("passes.biases.CACHED_BYTES", "passes.biases._UNCACHED_BYTES", "fusion.attention.CACHED_BYTES"):
        monkeypatch.setattr(f"compiler.{name}", 0)


@pytest.fixture
def early_sorting(monkeypatch):
    """Sorts a mask that is read only twice."""
    monkeypatch.setattr("compiler.passes.mask_tiles._FEWEST_READS", 2)


def by_hand(query, key, value, bias):
    return (query @ key.mT * 0.25 + bias).float().softmax(-1).to(value.dtype) @ value


def distances(query, key):
    return torch.arange(key.size(2), device=key.device) - torch.arange(query.size(2), device=key.device)[:, None]


def bucketed(query, key, table, indices):
    distance = distances(query, key)
    far = (8 + (distance.abs() / 7.9).log() * 2.9).long().clamp(max=15)
    buckets = (distance > 0) * 16 + torch.where(distance.abs() < 8, distance.abs(), far)
    return F.embedding(buckets, table).permute(2, 0, 1)[None]


def listed(query, key, table, indices):
    return table[indices.view(-1)].view(*indices.shape, -1).permute(2, 0, 1).contiguous()[None]


def by_column(query, key, table, indices):
    return table.T[:, indices]


def layers_with(bias, attention=attend, count=1):
    def layers(query, key, value, table, indices, *padding):
        term = sum(padding, start=bias(query, key, table, indices))
        for _ in range(count):
            query = attention(query, key, value, term)
        return query

    return layers


def biased_inputs(device, queries, keys, count=2, size=16, entries=32):
    table = torch.randn(entries, count).to(device, torch.float16)
    indices = torch.randint(-entries, entries, (queries, keys), device=device)
    return [*heads(device, queries=queries, keys=keys, size=size, counts=[count] * 3), table, indices]


def stores_bias(plan, inputs):
    return any(buffer.numel >= inputs[3].size(1) * inputs[4].numel() for buffer in plan.buffers)


@pytest.mark.parametrize(
    ("bias", "attention", "count", "entries"),
    [(bucketed, attend, 2, 32), (bucketed, by_hand, 1, 32), (listed, attend, 1, 300), (by_column, by_hand, 2, 256)],
)
def test_a_gathered_bias_is_right_without_being_stored(
    bias, attention, count, entries, small_cache, early_sorting, device
):
    def make():
        padding = additive(torch.arange(261, device=device) < 100, torch.float16, -math.inf)
        return [*biased_inputs(device, 67, 261, entries=entries), padding.view(1, 1, 1, -1)]

    layers, inputs = layers_with(bias, attention, count), make()
    compiled = compiled_as("flash_tma", layers, inputs, device)
    assert not stores_bias(compiled.executable.plan, inputs)
    assert_right(compiled, layers, make())


def test_only_distances_that_occur_are_looked_up(small_cache, device):
    def exact(query, key, table, indices):
        return F.embedding(distances(query, key) + 18, table).permute(2, 0, 1)

    inputs = biased_inputs(device, 19, 259, entries=19 + 259 - 1)
    compiled = compiled_as("flash", layers_with(exact), inputs, device, block_m=32)
    assert not any("embedding" in spec.label for spec in attention_specs(compiled.executable.plan))
    assert_right(compiled, layers_with(exact), inputs)


@pytest.mark.parametrize(
    "index",
    [
        lambda rows, columns: rows + columns,
        lambda rows, columns: columns - rows // 2,
        lambda rows, columns: torch.sub(columns, rows, alpha=2),
        lambda rows, columns: (columns - rows) * (columns > 9),
    ],
)
def test_indices_that_vary_along_a_diagonal_are_all_looked_up(index, small_cache):
    def bias(query, key, table, indices):
        return F.embedding(index(torch.arange(19)[:, None], torch.arange(259)) % 32, table).permute(2, 0, 1)

    [spec] = attention_specs(plan_of(layers_with(bias), biased_inputs("cpu", 19, 259)))
    assert "embedding" in spec.label


@pytest.mark.parametrize(("bias", "index"), [(listed, 32), (listed, 256), (by_column, -33)])
def test_an_index_out_of_range_fails_as_in_any_gather(bias, index, small_cache):
    inputs = biased_inputs("cpu", 3, 259)
    compiled = Compiled(layers_with(bias), inputs, "cpu")
    inputs[4][1, 7] = index
    with pytest.raises(Exception, match="index out of range"):
        compiled(*inputs)


@pytest.mark.parametrize("bias", [bucketed, listed])
@pytest.mark.parametrize("weights", [(), (3, 4)])
def test_only_a_large_bias_goes_unstored(bias, weights):
    for length in (512, 2048):
        inputs = biased_inputs("cpu", length, length, count=12, size=64)
        assert stores_bias(plan_of(layers_with(bias, count=4), inputs, weights), inputs) == (length == 512)


def test_a_small_bias_by_hand_is_not_sorted():
    inputs = [*biased_inputs("cpu", 512, 512), torch.zeros(1, 1, 1, 512).half()]
    plan = plan_of(layers_with(bucketed, by_hand, 4), inputs, weights=[3])
    assert {step.spec.kind for step in plan.steps} == {"pointwise", "attention"}


@pytest.mark.parametrize("bias", [bucketed, listed])
def test_a_gathered_bias_builds_with_wide_loads_and_no_assertion(bias):
    [spec] = attention_specs(plan_of(layers_with(bias), biased_inputs("cpu", 2048, 2048, count=12, size=64)))
    gpu = TARGETS["sm90"]
    [source] = registry.sources(
        spec, next(each for each in registry.suggestions(spec, gpu) if each.variant != "aten"), gpu
    )
    binary = build_for(source, "sm90")
    assert "assert" not in source.text and not spills(binary)
    narrow = [width for width in access_widths(binary, "ld") if width < 16]
    assert not narrow if bias is bucketed else set(narrow) == {2}  # Only the table's entries come one by one.


def filled(query, key, value, seen):
    return (query @ key.mT * 0.25).masked_fill(seen == 0, -math.inf).softmax(-1) @ value


def filled_then_scaled(query, key, value, seen):
    scores = torch.einsum("bhid,bhjd->bhij", query, key)
    scores = torch.where(seen, scores, torch.finfo(query.dtype).min) / query.new_full((), 1.5)
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), value)


def capped(query, key, value, seen):
    mask = additive(seen, query.dtype, torch.finfo(query.dtype).min)
    return (mask + (query @ key.mT / 30).tanh() * 30).softmax(-1) @ value


def is_hinted(plan):
    return all("tile_order" in spec.anchors[-1].args for spec in attention_specs(plan))


@pytest.mark.parametrize(
    ("attention", "dtype", "variant"),
    [
        (filled, torch.float16, "flash_tma"),
        (filled_then_scaled, torch.float32, "flash_tf32x3"),
        (capped, torch.bfloat16, "flash"),
    ],
)
def test_masks_by_hand_keep_their_meaning(attention, dtype, variant, early_sorting, device):
    def make():
        return heads(device, dtype, counts=(2, 2, 2))

    seen = patterns(device)
    compiled = compiled_as(variant, attention, [*make(), seen["holes"]], device)
    assert is_hinted(compiled.executable.plan)
    assert_right(compiled, attention, [*make(), seen["empty rows"]])
    _, key, value = inputs = make()
    key[0, 0, 130, 5], value[0, 1, 130, 5] = math.nan, math.inf
    assert_right(compiled, attention, [*inputs, seen["holes"]])


def test_a_huge_score_outweighs_a_mask_by_hand(device):
    def scaled(query, key, value, mask):
        return (query @ key.mT * -900 + mask).float().softmax(-1).half() @ value

    inputs = [each / 30 for each in heads(device, queries=65, counts=(1, 1, 1))]
    inputs.append(additive(torch.arange(KEYS, device=device)[None] < 100, torch.float16, -40_000))
    compiled = compiled_as("flash", scaled, inputs, device)
    assert is_hinted(compiled.executable.plan)
    inputs[0][..., 5], inputs[1][0, 0, 200, 5] = 1, -60
    assert_right(compiled, scaled, inputs)


def test_each_item_of_a_batch_skips_its_own_tiles(device):
    def both(query, key, value, past, padding):
        scores = (query @ key.mT).masked_fill(~past, torch.finfo(query.dtype).min) + padding
        return scores.softmax(-1) @ value

    inputs = [torch.randn(2, 4, length, 16).to(device, torch.float16) for length in (65, KEYS, KEYS)]
    lengths = torch.tensor([70, 280], device=device).view(2, 1, 1, 1)
    padding = additive(torch.arange(KEYS, device=device) < lengths, torch.float16, -math.inf)
    inputs += [torch.ones(65, KEYS, dtype=torch.bool, device=device).tril(150), padding]
    compiled = compiled_as("flash", both, inputs, device)
    assert is_hinted(compiled.executable.plan)
    assert_right(compiled, both, inputs)


def test_a_tile_is_full_only_if_no_mask_touches_it():
    def zeroed(query, key, value, seen, mask):
        return ((query @ key.mT).masked_fill(~seen, 0) + mask).softmax(-1) @ value

    columns = torch.arange(KEYS)[None]
    inputs = [*heads("cpu", counts=(1, 1, 1)), columns != 70, additive(columns < 192, torch.float16, -math.inf)]
    plan = plan_of(zeroed, inputs)
    sorting, buffers = plan.steps[:-1], dict(enumerate(inputs))
    wanted = [step for step in sorting if step.spec.outputs[0].dtype == torch.int64][-1].outputs[0]
    run_steps(sorting, last_uses(sorting, {wanted}), buffers, lambda step, given: run_graph(step.spec.graph, given))
    kinds_and_places = [divmod(code, 5) for code in buffers[wanted].flatten().tolist()]
    assert kinds_and_places == [(FULL, 0), (FULL, 2), (MIXED, 1), (EMPTY, 3), (EMPTY, 4)]


def test_made_up_operands_list_every_tile():
    [spec] = attention_specs(plan_of(filled, [*heads("cpu", counts=(4, 4, 4)), patterns("cpu")["holes"]]))
    order = make_operands(spec, torch.Generator())[spec.graph.inputs.index(spec.anchors[-1].args["tile_order"])]
    assert order.tolist() == [[MIXED * 5 + place for place in range(5)]] * 3


@pytest.mark.parametrize(
    "step", [lambda scores, mask: (scores + mask).tanh(), lambda scores, mask: scores.square() + mask, torch.mul]
)
def test_no_tile_is_skipped_where_the_scores_are_not_just_scaled_and_masked(step):
    def attention(query, key, value, mask):
        return step(query @ key.mT, mask).softmax(-1) @ value

    plan = plan_of(attention, [*heads("cpu", counts=(4, 4, 4)), torch.zeros(QUERIES, KEYS).half()])
    assert len(plan.steps) == 1 and not is_hinted(plan)
