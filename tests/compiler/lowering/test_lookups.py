"""`grid_sample`, embedding bags, `sort` and `topk` against eager, at their edges."""

import math

import pytest
import torch
import torch.nn.functional as F

from compiler.verify.domains import make_operands
from tests.plans import plan_of
from tests.support import Compiled, check, random


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("aligned", [False, True])
def test_grid_sample(device, mode, aligned):
    def inputs():
        grid = random((2, 4, 6, 2), torch.float32)
        grid[0, 0, :, 0] = torch.tensor([-1, 1, 0, 0.5, -3, 3])
        return [random((2, 3, 5, 8), torch.float32, device), grid.to(device)]

    def function(x, grid):
        paddings = ("zeros", "border", "reflection")
        return [
            *(F.grid_sample(x, grid, mode, padding, aligned) for padding in paddings),
            F.grid_sample(x[..., :1], grid, mode, "reflection", aligned),
        ]

    check(function, inputs, device)


def test_grid_sample_at_coordinates_that_are_not_finite(device):
    def inputs():
        grid = random((1, 2, 5, 2), torch.float32) / 3
        grid[0, 0, :, 0] = grid[0, 1, :, 1] = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30])
        return [random((1, 4, 4, 2), torch.float32, device).permute(0, 3, 1, 2), grid.to(device)]

    def function(x, grid):
        modes = [(mode, padding) for mode in ("bilinear", "nearest") for padding in ("zeros", "border")]
        return [F.grid_sample(x, grid, *each, False) for each in modes]

    check(function, inputs, device)


def bag_inputs(dtype, device):
    table, indices = random((9, 10), dtype), torch.randint(0, 9, (23,))
    table[3, :2], table[4, 1:3], indices[:3], indices[3:5] = math.nan, -math.inf, torch.tensor([2, 3, 4]), 2
    offsets = torch.tensor([0, 3, 3, 5, 20, 23])  # An empty bag, one of padding alone, and a long one.
    return [each.to(device) for each in (table, indices, offsets, random((23,), dtype))]


@pytest.mark.parametrize(("mode", "dtype"), [("sum", torch.float16), ("mean", torch.float32), ("max", torch.float32)])
def test_embedding_bags(device, mode, dtype):
    def function(table, indices, offsets, weights):
        weights = weights if mode == "sum" else None
        return (
            F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=2).relu(),
            F.embedding_bag(indices, table, offsets, mode=mode, include_last_offset=True, per_sample_weights=weights),
            F.embedding_bag(indices[:20].view(4, 5).int(), table, mode=mode),
            F.embedding_bag(indices[None, :1], table[:, :1], mode=mode),
        )

    check(function, lambda: bag_inputs(dtype, device), device)


@pytest.mark.parametrize(("operand", "wrong"), [(1, 9), (1, -1), (2, 24), (2, -1)])
def test_a_bag_out_of_range_raises(operand, wrong):
    inputs = bag_inputs(torch.float32, "cpu")[:3]
    compiled = Compiled(lambda table, indices, offsets: F.embedding_bag(indices, table, offsets), inputs, "cpu")
    inputs[operand][2] = wrong
    with pytest.raises(IndexError, match="out of range"):
        compiled(*inputs)


def test_made_up_bags_share_the_indices_evenly():
    inputs = bag_inputs(torch.float32, "cpu")[:3]
    [step] = plan_of(lambda table, indices, offsets: F.embedding_bag(indices, table, offsets), inputs).steps
    assert make_operands(step.spec, torch.Generator())[2].tolist() == [0, 4, 9, 13, 18, 23]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.uint8], ids=str)
def test_stable_sorts_keep_ties_in_order(device, dtype):
    def inputs():
        x = random((3, 19), dtype)
        if dtype.is_floating_point:
            x = x.round()
            x[0, :8] = torch.tensor([0.0, -math.nan, -0.0, math.inf, math.nan, 0.0, -math.inf, math.inf])
        else:
            x[0, :2] = torch.tensor([torch.iinfo(dtype).max, torch.iinfo(dtype).min])
        x = x.to(device)
        return [x.where(x == x, x.abs()) if x.is_cuda else x]  # There, eager sorts a NaN by its sign bit.

    def function(x):
        return (
            *x.sort(stable=True, descending=dtype.itemsize == 2),
            x.argsort(stable=True, dim=0, descending=True),
            x[:, :1].argsort(stable=True),
        )

    check(function, inputs, device)


def test_the_largest_values_of_a_row(device):
    def largest(logits):
        weights = logits.softmax(-1).topk(4).values
        return (
            weights / weights.sum(-1, keepdim=True),
            logits.topk(1, 0, largest=False).values,
            *logits.sort(stable=True),
        )

    check(largest, lambda: [random((5, 60), torch.float32, device).mul(4).round()], device)


@pytest.mark.parametrize("pick", [lambda x: x.topk(3), lambda x: x.sort(), lambda x: x.topk(3, sorted=False)[:1]])
def test_ties_come_in_eagers_order_where_that_is_not_stable(device, pick):
    compiled = Compiled(lambda x: pick(x * 2), [random((5, 20), torch.float32, device)], device)
    tied = torch.randint(2, (5, 20), device=device).float()
    assert all(map(torch.equal, compiled(tied), pick(tied * 2))) and compiled.executable.triton_kernels


@pytest.mark.parametrize("x", [torch.ones(1025), torch.ones(8, dtype=torch.int64)], ids=["long", "wide"])
def test_other_sorts_stay_in_aten(x):
    assert {step.spec.kind for step in plan_of(torch.sort, [x]).steps} == {"aten"}
