"""Sizes and values at which a lowering or a rewrite takes another path."""

import math

import pytest
import torch
import torch.nn.functional as F

import nbtune
from compiler.support.errors import UnsupportedGraphError
from tests.models.support import executor_for
from tests.support import Compiled, capture, check, random


def test_empty_tensors_beside_full_ones(device):
    def function(x, empty, weight):
        return torch.stack([empty, empty]), F.group_norm(empty, 1, weight), torch.cat([empty, x]) * 2

    check(function, lambda: [random(shape, torch.float32, device) for shape in ((3, 2), (0, 2), 2)], device)


def test_a_group_of_one_element(device):
    check(lambda x: F.group_norm(x, 4) + x, lambda: [random((3, 4), torch.float32, device)], device)


def test_a_linear_layer_squeezed_to_one_number(device):
    def inputs():
        return [random((1, 8), torch.float32, device), weight]

    weight = random((1, 8), torch.float32, device)
    check(lambda x, weight: F.linear(x, weight).squeeze().tanh(), inputs, device, weights=[1])


def test_a_sum_over_a_dimension_of_one_number_in_training(device):
    class Loss(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).mean().sum(0)

    model, x = Loss(4, 4, device=device), random((3, 4), torch.float32, device)
    fast = nbtune.compile(model, strict=True, executor=executor_for(device))
    torch.testing.assert_close(*(torch.autograd.grad(each(x), model.weight) for each in (fast, model)))
    assert fast.report.triton_kernels > 0


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("correction", [20_000, 30_000])
def test_a_split_variance_with_no_degree_of_freedom(device, correction):
    check(lambda x: x.var(correction=correction), lambda: [random(20_000, torch.float32, device)], device)


@pytest.mark.parametrize("length", [1000, 20_000])
def test_a_lone_float32_sum_that_cancels_is_rounded_once(device, length):
    torch.manual_seed(0)
    x = random(length, torch.float32, device)
    x -= x.mean()
    compiled = check(lambda x: (x.sum(), x.mean()), lambda: [x], device)
    assert compiled(x) == [x.double().sum().float(), x.double().mean().float()]


def test_float32_work_on_16_bit_inputs_keeps_its_kernel(device):
    check(lambda x: x.float().sum(1).exp(), lambda: [random((40, 50), torch.float16, device)], device)


def test_position_buckets_of_relative_attention(device):
    def buckets(positions):
        distance = (positions[:, None] - positions).abs()
        far = 8 + (torch.log(distance.float() / 8) / math.log(16) * 8).long()
        return torch.where(distance < 8, distance, torch.min(far, torch.full_like(far, 15)))

    check(buckets, lambda: [torch.arange(70, device=device)], device)


def test_an_offset_into_an_inputs_storage_is_not_compiled():
    with pytest.raises(UnsupportedGraphError, match="storage"):
        capture(lambda x: x.as_strided((2, 2), (1, 2), 1) * 2, [torch.ones(20)[5:]])


def test_softmax_of_a_product_with_a_fully_masked_row(device):
    def function(x, mask):
        scaled = x.masked_fill(mask, torch.finfo(x.dtype).min) * 0.3
        return scaled.softmax(1), scaled.log_softmax(1).exp()

    mask = torch.arange(4, device=device)[:, None] == 1
    check(function, lambda: [random((4, 50), torch.float32, device), mask], device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_a_constant_zero_keeps_its_sign(device, dtype):
    def function(x):
        return 1 / (x * -0.0), 1 / x.masked_fill(x > 0, -0.0), 1 / (x * 0 + torch.full_like(x, -0.0))

    check(function, lambda: [random(8, dtype, device)], device, target="sm90")


def test_a_chain_longer_than_pythons_stack(device):
    def function(x):
        for step in range(200):
            x = x ^ step
        return x

    compiled = check(function, lambda: [random([9], torch.int32, device)], device)
    assert compiled.executable.triton_kernels == 1


def test_a_view_after_an_op_on_a_broadcast_input(device):
    def inputs():
        return [random((3, 1, 4), torch.bool, device).expand(3, 5, 4), random((3, 5, 4), torch.float32, device)]

    check(lambda mask, x: torch.where(mask, x, -x).view(-1) * 2, inputs, device)


@pytest.mark.parametrize("shape", [(1, 2, 96, 96), (1, 1, 1, 16_411)], ids=["split", "prime"])
def test_long_rows(device, shape):
    def function(x):
        return x.var((1, 2, 3)), x.amax((1, 2, 3)), x.argmin(), F.group_norm(x, 1), x.flatten(1).softmax(1)

    check(function, lambda: [random(shape, torch.bfloat16, device) + 5], device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_largest_magnitude_keeps_nan_and_infinity(device, dtype):
    rows = [[1, -3, 2], [-math.inf, 1, 0], [math.inf, -math.nan, 0], [math.nan, 5, 1], [-0.0, -0.0, -0.0]]
    x = torch.tensor(rows, dtype=dtype, device=device)
    compiled = Compiled(lambda x: torch.linalg.vector_norm(x, math.inf, 1), [torch.ones_like(x)], device)
    [got] = compiled(x)
    torch.testing.assert_close(got, x.new_tensor([3, math.inf, math.nan, math.nan, 0]), rtol=0, atol=0, equal_nan=True)
    compiled.assert_generated()
