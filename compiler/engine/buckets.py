"""Rounds a call's sizes up to buckets, and estimates what a call costs in each."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compiler.ir.aten import is_view
from compiler.ir.graph import Graph, Node
from compiler.ir.layout import round_up
from compiler.ir.sizes import Point, Size, apply, checker, evaluator, symbols_in
from compiler.ir.symbols import Values

STEPS = (1, 2, 4, 8)
"""A ladder has this many sizes from one power of two to the next."""
_SEARCHED = 64  # Sizes above a ladder's, for one that the graph's conditions allow.
_REMEMBERED = 1 << 14
_GOOD_RATIO, _GOOD_US = 1.15, 10.0
_LAUNCH_US, _EAGER_OP_US = 1.0, 20.0  # For each op. About three share a kernel.
_RATES = {"cuda": (4e8, 8e6), "cpu": (5e4, 1e4)}  # FLOPs, and bytes of the ops' results, in a microsecond.


@dataclass(frozen=True)
class Bucket:
    values: Values
    padded: frozenset[int]
    """The symbols that may have other values in a call."""

    def holds(self, values: Values, sizes: frozenset[int]) -> bool:
        """`sizes` are the symbols that shapes depend on. A plan's own conditions have the last word."""
        pairs = enumerate(zip(values, self.values, strict=True))
        return all(
            value == own if number not in self.padded else number not in sizes or value <= own
            for number, (value, own) in pairs
        )


class Ladder:
    """One graph's buckets, and a cost model of its calls."""

    def __init__(self, graph: Graph, conditions: Sequence[Size], device: str) -> None:
        self.sizes = symbols_in([node.result for node in (*graph.inputs, *graph.nodes)])
        self._bounds = sorted({each + gap for each in _integers_in(conditions) for gap in (-1, 0)}, reverse=True)
        terms = defaultdict[tuple[Any, ...], float](float)
        ops = [node for node in graph.nodes if node.op != "getitem" and not is_view(node)]
        for node in ops:
            for factors, us in _work_of(node, *_RATES[device]):
                fixed = math.prod(each for each in factors if type(each) is int)
                terms[tuple(each for each in factors if type(each) is Size)] += us * fixed
        self._ops = len(ops)
        self.allows = functools.lru_cache(_REMEMBERED)(checker(conditions))
        work_us = apply("add", 0.0, *(apply("mul", us, *factors) for factors, us in terms.items()))
        self._work_us: Callable[[Values], float] = functools.lru_cache(_REMEMBERED)(evaluator(work_us))

    def cost_us(self, values: Values) -> float:
        return self._ops * _LAUNCH_US + self._work_us(values)

    def eager_us(self, values: Values) -> float:
        return max(self._ops * _EAGER_OP_US, 2 * self._work_us(values))

    def is_good(self, bucket_us: float, exact_us: float) -> bool:
        """Whether a finer bucket would not be worth its plan."""
        return bucket_us <= max(_GOOD_RATIO * exact_us, exact_us + _GOOD_US)

    def buckets_for(self, values: Values, padded: frozenset[int]) -> list[Bucket]:
        """Ever finer ones, up to the first that is good."""
        found, exact_us = [], self.cost_us(values)
        for steps in STEPS:
            found.append(self.rounded(values, padded, steps))
            if self.is_good(self.cost_us(found[-1].values), exact_us):
                break
        return list(dict.fromkeys(found))

    def rounded(self, values: Values, padded: frozenset[int], steps: int) -> Bucket:
        """The graph must be right at the bucket's own sizes, so they keep to its conditions, as `values` do."""
        numbers = [number for number in sorted(padded & self.sizes) if type(values[number]) is int]
        wanted = tuple(rung(value, steps) if number in numbers else value for number, value in enumerate(values))
        if self.allows(wanted):
            return Bucket(wanted, padded)
        for number in numbers:
            lower = (bound for bound in self._bounds if values[number] < bound < wanted[number])
            sizes = itertools.chain(range(wanted[number], wanted[number] + _SEARCHED), lower)
            values = next(filter(self.allows, (_with(values, number, size) for size in sizes)), values)
        return Bucket(values, padded)

    def below(self, bucket: Bucket) -> list[Point]:
        """For each padded size, calls down to half of it that differ from the bucket's sizes only in that."""
        found: list[Values] = []
        numbers = bucket.padded & self.sizes
        # A condition may tie equal sizes together.
        ties = {frozenset(n for n in numbers if bucket.values[n] == bucket.values[number]) for number in numbers}
        for group in ties | {frozenset({number}) for number in numbers}:
            size = bucket.values[min(group)]
            for start in {size - 1 - size * part // 11 for part in range(6)} if type(size) is int else ():
                calls = (
                    tuple(each if number in group else own for number, own in enumerate(bucket.values))
                    for each in range(start, max(start - _SEARCHED, 0), -1)
                )
                found += itertools.islice(filter(self.allows, calls), 1)
        return list(map(Point, found))


def rung(size: int, steps: int) -> int:
    """The next size on the ladder. From 16 on it is a multiple of 8, which keeps rows aligned."""
    if size <= 1:
        return size
    octave = 1 << (size - 1).bit_length() - 1
    return round_up(size, max(octave // steps, 8 if size > 16 else 1))


def _with(values: Values, number: int, value: int) -> Values:
    return (*values[:number], value, *values[number + 1 :])


def _integers_in(sizes: Sequence[Any]) -> Iterator[int]:
    for size in sizes:
        if type(size) is Size and size.op != "symbol":
            yield from _integers_in(size.args)
        elif type(size) is int:
            yield size


def _work_of(node: Node, flops: float, bandwidth: float) -> Iterator[tuple[Sequence[Any], float]]:
    """Products of sizes, each with its microseconds for one unit."""
    result = next(filter(None, node.result if isinstance(node.result, tuple) else [node.result]), None)
    if result is None:
        return
    yield result.shape, result.dtype.itemsize / bandwidth
    name, flop_us = node.op.split(".")[1], result.dtype.itemsize / 2 / flops
    if name in ("mm", "bmm", "addmm"):
        yield (*result.shape, node.args["mat2"].shape[-2]), 2 * flop_us
    elif name.startswith("convolution"):
        yield (*result.shape, *node.args["weight"].shape[1:]), 2 * flop_us
    elif "attention" in name and "key" in node.args:
        yield (*result.shape, node.args["key"].shape[-2]), 4 * flop_us
