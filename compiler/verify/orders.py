"""Makes sure that this torch orders ties and NaN as a sort's kernel does. An example seldom has either.

Torch promises no such order, and its releases and devices differ.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from compiler.ir.aten import call
from compiler.ir.graph import Graph
from compiler.ir.layout import BITS
from compiler.ir.sort_ops import BY_BITS, LEADERS, NETWORK, NETWORK_WIDTH, RANKS, SELECTED

_MOST_ROWS, _MOST_ELEMENTS = 32, 8192


def orders_match(graph: Graph, device: torch.device) -> bool:
    sorts = [node for node in graph.nodes if node.op in (LEADERS, RANKS)]
    return all(
        _matches(node.op, node.source.shape, node.source.dtype, device, tuple(node.args.items())[1:]) for node in sorts
    )


@functools.lru_cache(maxsize=256)
def _matches(op: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, settings: Any) -> bool:
    """At the op's own size, by which torch chooses its kernel. A few rows are repeated to fill it."""
    args = dict(settings)
    dim, length = args["dim"] - (op == RANKS), shape[args["dim"]]
    others = [*shape[:dim], *shape[args["dim"] + 1 :]]
    rows = tied_rows(max(4, min(_MOST_ROWS, _MOST_ELEMENTS // length)), length, dtype)
    expected = modelled_indices(rows, args.get("count", length), args["descending"], args["order"])
    expected = expected.argsort() if op == RANKS else expected
    for start in range(0, len(rows), count := math.prod(others)):
        picks = (torch.arange(count, device=device) + start).remainder(len(rows)).view(others)
        x, wanted = (each.to(device)[picks].movedim(-1, dim).contiguous() for each in (rows, expected))
        found = call(op, {"source": x.unsqueeze(dim).expand(shape) if op == RANKS else x, **args})
        if not torch.equal(found.narrow(dim, 0, wanted.size(dim)).long(), wanted):
            return False
    return True


def tied_rows(count: int, length: int, dtype: torch.dtype) -> Tensor:
    """Each row draws on a few values of its own, among them the zeros, the extremes and NaN of either sign."""
    if dtype.is_floating_point:
        positive = torch.tensor([0, 1, 2, math.inf, math.nan], dtype=dtype, device="cpu").view(BITS[dtype.itemsize])
        positive &= torch.iinfo(positive.dtype).max
        values = torch.cat([positive, positive | torch.iinfo(positive.dtype).min])
    else:
        limits = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
        values = torch.tensor([limits.min, 0, 1, 2, limits.max - 1, limits.max], device="cpu").to(dtype)
    generator = torch.Generator().manual_seed(0)
    weights = torch.rand(count, len(values), generator=generator, dtype=torch.float32, device="cpu") ** 4
    return values[torch.multinomial(weights, length, True, generator=generator)].view(dtype)


def modelled_indices(rows: Tensor, count: int, descending: bool, order: str) -> Tensor:
    """The first `count` indices of each row, worked out in Python. `ir/sort_ops.py` describes the orders."""
    bits = rows.view(BITS[rows.itemsize]) if rows.is_floating_point() else rows
    pairs = zip(rows.tolist(), bits.tolist(), strict=True)
    return torch.tensor([_row_indices(*pair, count, descending, order) for pair in pairs], device="cpu")


def _row_indices(values: list[float], bits: list[int], count: int, descending: bool, order: str) -> list[int]:
    def key(place: int, signed_zeros: bool = False) -> tuple[float, ...]:
        """Less for what comes first."""
        value, sign = values[place], -1 if bits[place] < 0 else 1
        parts: tuple[float, ...]
        if math.isnan(value):
            parts = (sign, sign * bits[place], 0) if order == BY_BITS else (1, 0, 0)
        else:
            parts = (0, value, sign * signed_zeros)
        return tuple(-part for part in parts) if descending else parts

    places = list(range(len(values)))
    if order.startswith(SELECTED):
        chosen = sorted(places, key=lambda place: key(place, True))[:count]
        places = sorted(chosen, key=lambda place: (key(place, True) == key(chosen[-1], True), place))
    if order == SELECTED:
        return places
    if not order.endswith(NETWORK):
        return sorted(places, key=key)
    lanes = [*((key(place), place) for place in places), *[None] * (NETWORK_WIDTH - count)]
    for power in range(1, NETWORK_WIDTH.bit_length()):
        for stride in (1 << lower for lower in reversed(range(power))):
            for lane in (lane for lane in range(NETWORK_WIDTH) if not lane & stride):
                low, high = lanes[lane], lanes[lane + stride]
                is_in_order = high is None or (low is not None and low[0] < high[0])
                if is_in_order == bool(lane >> power & 1):
                    lanes[lane], lanes[lane + stride] = high, low
    return [lane[1] for lane in lanes if lane]
