"""`grid_sample` and embedding bags against eager, at their edges."""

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
