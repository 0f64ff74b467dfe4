"""Each rule, with all of its operand's sizes padded."""

import pytest
import torch
import torch.nn.functional as F

from compiler.engine.buckets import Bucket
from compiler.engine.padded_runner import PaddedRunner
from compiler.engine.settings import Settings
from compiler.padding import norms
from tests.compiler.padding.cases import IMAGES, SEQUENCES, fixed, function_of, heads, lines_of
from tests.compiler.padding.support import Traced, check_sizes
from tests.plans import default_plan
from tests.support import capture

LENGTHS, AREAS = ((4, 16), (3, 7), (2, 16), (4, 5)), ((4, 12, 16), (3, 7, 10), (2, 12, 5), (4, 6, 13))


def sequences(device, dtype=None):
    return lambda batch, length: [torch.randn(batch, length, 8, device=device, dtype=dtype)]


def images(device, dtype=None):
    return lambda batch, height, width: [torch.randn(batch, 4, height, width, device=device, dtype=dtype)]


@pytest.mark.parametrize("family", SEQUENCES)
def test_ops_on_sequences(family, device):
    check_sizes(function_of(lines_of(SEQUENCES[family])), sequences(device), *LENGTHS)


@pytest.mark.parametrize("family", IMAGES)
def test_ops_on_images(family, device):
    check_sizes(function_of(lines_of(IMAGES[family])), images(device), *AREAS)


def test_long_statistics_are_taken_in_pieces(device, monkeypatch):
    monkeypatch.setattr(norms, "LONG_ROW", 64)
    check_sizes(lambda x: F.group_norm(x + 100, 2), images(device), *AREAS)


def test_draws_keep_their_distribution(device):
    def draws(x):
        chosen = torch.multinomial(x[..., 0].abs(), 500, replacement=True)
        return torch.rand_like(x), F.dropout(x * 0 + 1), torch.bernoulli(x * 0 + 0.25), (chosen < x.size(1)).float()

    make = sequences(device)
    traced = Traced(draws, make(3, 100))
    # Only a call that fills the bucket draws the same numbers as eager, and so can pass the check.
    tensors, padding = traced.tensors(make(4, 256)), traced.sized.padding(Bucket((4, 256, 8), frozenset({0, 1})))
    traced.runner = PaddedRunner(traced.sized, padding, tensors, Settings(strict=True))
    means = [each.mean().item() for each in traced(*make(3, 150))]
    assert means[:3] == pytest.approx([0.5, 1, 0.25], abs=0.1)
    assert means[3] == 1


def test_an_index_into_the_padding_is_out_of_range():
    def make(length, index=0):
        return [torch.randn(length, 8), torch.tensor(index)]

    traced = Traced(lambda x, index: x.index_select(0, index), make(5)).compile(make(8), make(5))
    assert traced(*make(6, 5))[0].isfinite().all()
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        traced(*make(6, 6))


def test_an_op_refuses_only_the_sizes_that_it_mixes(device):
    traced = Traced(lambda x: x.median(1)[0], sequences(device)(3, 7))
    assert not traced.sized.padding(Bucket((4, 16, 8), frozenset({0, 1})))
    assert traced.sized.exact == {1: "aten.median.dim"}


def attention_block(x, weight):
    query, key, value = F.linear(F.layer_norm(x, (8,)), weight).chunk(3, -1)
    return F.scaled_dot_product_attention(heads(query), heads(key), heads(value))


def handwritten_block(x, weight):
    query, key, value = F.linear(F.layer_norm(x, (8,)), weight).chunk(3, -1)
    return (query @ key.mT).softmax(-1) @ value


def residual_block(x, weight):
    first = F.conv1d(x.mT, weight[:8, :, None]).relu()
    second = F.conv1d(first, fixed(x, 8, 8, 3), padding=1) + first
    return F.group_norm(torch.cat([first, second], 1), 2)


@pytest.mark.parametrize("block", [attention_block, handwritten_block, residual_block])
def test_masks_need_no_kernels_of_their_own(block):
    def make(batch, length):
        return [torch.randn(batch, length, 8), torch.nn.Parameter(torch.randn(24, 8))]

    def steps(graph):
        return len(default_plan(graph.moved("cuda"), "cuda", frozen=True).call_steps)

    traced = check_sizes(block, make, (4, 32), (3, 20))
    assert steps(traced.runner.padding.captured.graph) <= steps(capture(block, make(4, 32), [1]).graph)


def test_floats_that_vary_join_their_kernel():
    traced = check_sizes(
        lambda x: (x / x.size(1) ** 0.5).clamp(max=2 / x.size(0)), sequences("cpu", torch.half), *LENGTHS
    )
    [step] = default_plan(traced.runner.padding.captured.graph.moved("cuda"), "cuda").call_steps
    assert step.spec.kind == "pointwise"


def test_kernels_ignore_the_padding(device):
    def block(x):
        return F.max_pool2d(F.group_norm(x, 2), 3, 2, 1).flip(2).flatten(2).softmax(-1)

    traced = check_sizes(
        block, images(device), (2, 8, 8), (2, 5, 6), executor="interpreter" if device == "cpu" else "auto"
    )
    assert traced.runner.program.executable.triton_kernels and not traced.runner.program.executable.fallbacks
