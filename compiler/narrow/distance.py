"""How far a narrowed graph's answer lies from its own at full precision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from compiler.ir.graph import Graph
from compiler.verify.accuracy import judge

_ROWS = 256  # Of logits, compared at once.
_LEAST_VOCABULARY, _PADDING = 20, 0.005  # A table may have a few more rows than there are tokens.
_LEAST_NOISE = 4096


class Distance(NamedTuple):
    error: float = 0.0
    """The worst output's relative distance. For integers, the share that differ."""
    divergence: float | None = None
    """For a language model: the mean Kullback-Leibler divergence of its next token, in nats."""


def logits_among(graph: Graph) -> list[int]:
    """The outputs that give each position a score for every row of a table that the graph looks up."""
    tables = {node.source.shape for node in graph.nodes if node.op == "aten.embedding.default"}
    widths = {width for _, width in tables}
    floats = ((place, node.shape) for place, node in enumerate(graph.outputs) if node.dtype.is_floating_point)
    return [
        place
        for place, shape in floats
        if len(shape) in (2, 3) and shape[-1] not in widths
        if any(rows >= _LEAST_VOCABULARY and 0 <= rows - shape[-1] <= rows * _PADDING for rows, _ in tables)
    ]


def distance(ours: Sequence[Tensor], exact: Sequence[Tensor], logits: Sequence[int]) -> Distance:
    errors = [judge([got], [wanted], [wanted]).error for got, wanted in zip(ours, exact, strict=True)]
    return Distance(max(errors, default=0.0), max((_divergence(ours[at], exact[at]) for at in logits), default=None))


def _divergence(ours: Tensor, exact: Tensor) -> float:
    total, pieces = 0.0, (each.flatten(0, -2).split(_ROWS) for each in (ours, exact))
    for got, wanted in zip(*pieces, strict=True):
        got, wanted = got.float().log_softmax(-1), wanted.float().log_softmax(-1)
        total += float((wanted.exp() * (wanted - got)).where(wanted.isfinite(), 0).sum())
    return max(total, 0.0) / math.prod(exact.shape[:-1]) if math.isfinite(total) else math.inf


def looks_like_noise(arguments: Sequence[Tensor]) -> bool:
    """Whether the largest could have come from `rand`, `randn` or `randint`."""
    largest = max(arguments, key=torch.numel, default=None)
    if (
        largest is None
        or largest.is_complex()
        or largest.numel() < (_LEAST_NOISE if largest.is_floating_point() else 64)
    ):
        return False
    values = largest.flatten()[: 1 << 20].double()
    centred, room = (values - values.mean()) / values.std(), 5 / math.sqrt(len(values))
    skew, kurtosis = (float(centred.pow(power).mean()) for power in (3, 4))
    is_shaped = abs(skew) < 2.5 * room and (abs(kurtosis - 3) < 5 * room or abs(kurtosis - 1.8) < 1.2 * room)
    is_uniform_if_integer = largest.is_floating_point() or kurtosis < 2.4
    return is_shaped and is_uniform_if_integer and abs(float((centred[1:] * centred[:-1]).mean())) < room
