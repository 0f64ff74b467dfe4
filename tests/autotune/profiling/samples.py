"""A model whose lines have known costs."""

import inspect
import math

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        normed = self.norm(x)
        hidden = self.up(normed)
        hidden = torch.relu(hidden)
        return x + self.down(hidden)


class Net(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.blocks = nn.ModuleList([Block(width), Block(width)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def line_of(owner, text):
    lines, first = inspect.getsourcelines(owner)
    return first + next(index for index, line in enumerate(lines) if text in line)


def row_of(profile, text):
    (row,) = (row for row in profile.lines if text in row.code)
    return row


def assert_sums(profile):
    for table in (profile.lines, profile.modules, profile.kernels):
        assert math.isclose(sum(row.ms for row in table), profile.ms, rel_tol=1e-6)
        assert sum(row.allocated_bytes for row in table) == profile.allocated_bytes
        assert sum(row.launches for row in table) == profile.launches
    assert math.isclose(profile.modules[0].total_ms, profile.ms, rel_tol=1e-6)
    assert math.isclose(sum(profile.verdict.shares.values()), 1.0, rel_tol=1e-6)
