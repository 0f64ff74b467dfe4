"""A few buckets that serve all sizes up to given ones well."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from torch import Tensor

from compiler.engine.buckets import Bucket, Ladder, rung
from compiler.ir.graph import TensorType
from compiler.ir.layout import allocate
from compiler.ir.sizes import Point, symbols_in
from compiler.ir.symbols import Symbols, Values, box

_MOST_POINTS = 400
_LEAST_GAIN = 0.02  # Of the mean logarithm of a call's time.


def covering(ladder: Ladder, most: Values, padded: frozenset[int], count: int) -> list[Bucket]:
    """Up to `count` buckets to add to that for `most`, chosen greedily for sizes spread evenly over octaves."""
    groups: dict[int, list[int]] = {}
    for number in sorted(padded & ladder.sizes):  # Equal sizes, such as a text's and its mask's, vary together.
        groups.setdefault(most[number], []).append(number)
    steps = 2 if math.prod(2 * size.bit_length() for size in groups) <= _MOST_POINTS else 1
    grids = [sorted({min(rung(size, steps), top) for size in _spread(top)}) for top in groups]
    buckets = []
    for sizes in itertools.islice(itertools.product(*grids), 4 * _MOST_POINTS):
        chosen = {number: size for numbers, size in zip(groups.values(), sizes, strict=True) for number in numbers}
        if ladder.allows(values := tuple(chosen.get(number, value) for number, value in enumerate(most))):
            buckets.append(Bucket(values, padded))
    costs = {bucket: ladder.cost_us(bucket.values) for bucket in buckets}
    held = {bucket: [each for each in buckets if bucket.holds(each.values, ladder.sizes)] for bucket in buckets}
    times, found = dict.fromkeys(buckets, ladder.cost_us(most)), list[Bucket]()

    def gain(bucket: Bucket) -> float:
        wasteful = (each for each in held[bucket] if not ladder.is_good(times[each], costs[each]))
        return sum(max(0.0, math.log(times[each] / costs[bucket])) for each in wasteful) / len(buckets)

    while buckets and len(found) < count and gain(best := max(buckets, key=gain)) > _LEAST_GAIN:
        found.append(best)
        times |= {each: min(times[each], costs[best]) for each in held[best]}
    return found


def _spread(top: int) -> list[int]:
    return [top, *(math.ceil(2 ** (half / 2)) for half in range(2 * top.bit_length()))]


def cut_to(symbols: Symbols, ladder: Ladder, bucket: Bucket, tensors: Sequence[Tensor]) -> list[Tensor]:
    """A larger call's inputs, cut to a little less than the bucket's sizes, so that a check sees some padding."""
    values = bucket.values
    for number in sorted(bucket.padded & ladder.sizes):
        smaller = tuple(size - 1 if each == number else size for each, size in enumerate(values))
        values = smaller if smaller[number] > 1 and ladder.allows(smaller) else values
    point, pieces = Point(values), list(tensors)
    for place, symbolic in enumerate(symbols.types):
        if not isinstance(symbolic, TensorType):
            pieces[place] = box(point(symbolic))
        elif symbols_in(symbolic):
            piece = tensors[place].detach()[tuple(map(slice, point(symbolic.shape)))]
            pieces[place] = piece if 0 in piece.stride() else allocate(point(symbolic), piece.device).copy_(piece)
            pieces[place].requires_grad_(tensors[place].requires_grad)
    return pieces
