"""The order of a short row, from which `sort` and `topk` gather their results."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from compiler.lowering import functions as fn
from compiler.lowering.ops.reductions import Row, reduction
from compiler.lowering.ops.rule import Lowering
from compiler.lowering.value import HALVES, Value, apply, typed, where

if TYPE_CHECKING:
    from compiler.lowering.evaluator import Site

ARGSORT = "nbtune.argsort"
LONGEST_SORT = 1024
SORTED_TYPES = (*HALVES, torch.float32, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32)
"""Those that leave room for a position in a key of 64 bits."""
_MOST_SELECTED = 16  # Up to here, one reduction for each result costs less than a sorting network.


def _ordinal(x: Value, dtype: torch.dtype) -> Value:
    """An int32 that orders as `x` does in eager: the zeros are equal, and every NaN is above all else."""
    if not dtype.is_floating_point:
        return x.to(torch.int32)
    bits = torch.int32 if dtype == torch.float32 else torch.int16
    template = f"{{0}}.to(tl.int{8 * bits.itemsize}, bitcast=True)"
    magnitude = apply(template, typed(x.to(dtype)), dtype=bits).to(torch.int32) & torch.iinfo(bits).max
    return where(fn.is_nan(x), torch.iinfo(bits).max, where(x < 0, -magnitude, magnitude))


def _argsort(x: Value, row: Row, site: Site) -> Value:
    """A key is a value and then its position. No two are equal, so any way to sort them is stable."""
    args, dtype = site.node.args, site.node.source.dtype
    if row.length == 1:
        return row.reduce("min", _ordinal(x, dtype) & 0)
    ordinal, wide = _ordinal(x, dtype), torch.int64 if dtype.itemsize > 2 else torch.int32
    key = (~ordinal if args["descending"] else ordinal).to(wide) * LONGEST_SORT + row.place.to(wide)
    last = torch.iinfo(wide).max
    if args["count"] > _MOST_SELECTED:
        result = apply("tl.sort({0}, 1)", where(row.place < row.length, key, last))
    else:
        least = result = row.reduce("min", key)
        for place in range(1, args["count"]):
            least = row.reduce("min", where(key > least, key, last))
            result = where(row.place.equals(place), least, result)
    return where(row.place < args["count"], result & (LONGEST_SORT - 1), 0)


SORTING: dict[str, Lowering] = {ARGSORT: replace(reduction(_argsort, converts=False), needs_whole_row=True)}
