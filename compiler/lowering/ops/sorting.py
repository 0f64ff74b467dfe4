"""Short sorts and `topk`, with ties and NaN exactly where torch's CUDA kernels put them."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import BITS, next_power_of_two
from compiler.ir.sort_ops import BY_BITS, LEADERS, NETWORK, NETWORK_WIDTH, RANKS, SELECTED, SELECTED_NETWORK, STABLE
from compiler.lowering import functions as fn
from compiler.lowering.index import replaced
from compiler.lowering.ops.reductions import Row, reduction
from compiler.lowering.ops.rule import Lowering
from compiler.lowering.value import FLOAT8, TRITON_TYPES, Value, apply, counter, typed, variable, where

if TYPE_CHECKING:
    from compiler.lowering.evaluator import Site

TOPK = "aten.topk.default"
SORTS = ("aten.sort.default", "aten.sort.stable", TOPK)
_LONGEST_SELECTION = 1024
_MOST_COMPARISONS = 1 << 26  # Each element is compared with its whole row.
_LONGEST_MERGE = 128 if torch.__version__ >= "2.12" else 0  # Longer rows, and in 2.11 all, get a radix sort.


def order_of(sort: Node) -> str:
    """The order that eager is expected to give. `verify/orders.py` makes sure."""
    x = sort.source
    if sort.op == TOPK:
        return SELECTED_NETWORK if sort.args["sorted"] else SELECTED
    length = x.shape[sort.args["dim"]]
    if length <= NETWORK_WIDTH and not sort.args.get("stable"):
        return NETWORK
    return BY_BITS if x.dtype.is_floating_point and x.type.device == "cuda" and length > _LONGEST_MERGE else STABLE


def sort_refusal(sort: Node) -> str | None:
    x = sort.source
    if x.dtype not in TRITON_TYPES or x.dtype == FLOAT8:
        return f"nbtune has no kernels for {x.dtype}"
    if not x.shape or x.shape[sort.args["dim"]] < 2 or not x.type.numel or sort.args.get("k") == 0:
        return "it has nothing to sort"
    length = x.shape[sort.args["dim"]]
    if sort.op != TOPK:
        is_long = order_of(sort) != NETWORK and length * x.type.numel > _MOST_COMPARISONS
        return "sorts of this size are left to the library" if is_long else None
    if length > _LONGEST_SELECTION or sort.args["k"] > NETWORK_WIDTH:
        return f"only the top {NETWORK_WIDTH} or fewer, of at most {_LONGEST_SELECTION}, have a kernel"
    if torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms are asked for, and may order its ties otherwise"
    return None


def _ordinal(x: Value, node: Node, order: str) -> Value:
    """An integer that is greater for what comes first."""
    dtype = node.source.dtype
    wide = torch.int64 if dtype.itemsize == 8 else torch.int32
    if dtype.is_floating_point:
        narrow = BITS[dtype.itemsize]
        bitcast = f"{{0}}.to(tl.{TRITON_TYPES[narrow]}, bitcast=True)"
        bits, greatest = apply(bitcast, typed(x.to(dtype)), dtype=narrow).to(wide), torch.iinfo(narrow).max
        magnitude = bits & greatest
        ordinal = where(bits < 0, ~magnitude if order == SELECTED else -magnitude, magnitude)
        ordinal = ordinal if order == BY_BITS else where(fn.is_nan(x), greatest, ordinal)
    else:
        ordinal = typed(x.to(wide))
    return ordinal if node.args["descending"] else ~ordinal


def _ranks(x: Value, row: Row, site: Site) -> Value:
    """Counts what comes before each element."""
    node, dim = site.node, site.node.args["dim"]
    own = site.read(node.source, replaced(row.position, dim, row.position[dim - 1]))
    theirs, ours = (_ordinal(each, node, node.args["order"]) for each in (x, own))
    is_before = (theirs > ours) | (theirs.equals(ours) & (row.place < row.position[dim - 1].value()))
    return row.reduce("sum", is_before.to(torch.int32))


def _leaders(x: Value, row: Row, site: Site) -> Value:
    """Orders them in a tile of lanes that is only as wide as the result. `tl.gather` fails to build for such shapes."""
    node, count, order = site.node, site.node.args["count"], site.node.args["order"]
    width, columns = next_power_of_two(count), next_power_of_two(row.length)
    lane = variable(f"tl.arange(0, {width})[None, :]", torch.int32, [])
    places = where(counter(row.across) >= 0, lane, 0)  # A whole tile, whatever the source varies along.
    if order == NETWORK:
        keys = where(places >= 0, _ordinal(x, node, NETWORK), 0)
    else:
        keys, places = _select(_ordinal(x, node, SELECTED), row, places, count)
        keys = where(keys.equals(-1), 0, keys) if node.source.dtype.is_floating_point else keys  # Joins the zeros.
    if order != SELECTED:
        places = _network(keys, where(lane < count, places, -1), lane, width)
    if 1 < width < columns:
        repeated = f"tl.broadcast_to({{0}}[:, None, :], ({{0}}.shape[0], {columns // width}, {width}))"
        places = apply(f"tl.reshape({repeated}, ({{0}}.shape[0], {columns}))", places)
    return where(row.place < count, places, 0)


def _select(ordinal: Value, row: Row, lane: Value, count: int) -> tuple[Value, Value]:
    """The greatest and their places, as a radix select lists them."""
    place, is_left, results = row.place.to(torch.int32), row.place >= 0, []
    for _ in range(count):
        best = row.reduce("max", where(is_left, ordinal, torch.iinfo(ordinal.dtype).min))
        found = row.reduce("min", where(is_left & ordinal.equals(best), place, row.length))
        is_left = is_left & place.differs(found)
        results.append((best, found))
    keys, places = results[-1][0], lane * 0 + 2 * _LONGEST_SELECTION
    for number, (best, found) in enumerate(results):
        places = where(lane.equals(number), where(best.equals(keys), found + _LONGEST_SELECTION, found), places)
    places = apply("tl.sort({0}, 1)", places) if count > 1 else places
    for best, found in results[:-1]:
        keys = where(places.equals(found), best, keys)
    return keys, places & (_LONGEST_SELECTION - 1)


def _partners(tile: Value, stride: int, width: int) -> Value:
    """In each lane, the value of `lane ^ stride`."""
    pairs = apply(f"tl.reshape({{0}}, ({{0}}.shape[0], {width // stride // 2}, 2, {stride}))", tile)
    return apply("tl.reshape({0} ^ tl.xor_sum({0}, 2, keep_dims=True), {1}.shape)", pairs, tile)


def _network(keys: Value, places: Value, lane: Value, width: int) -> Value:
    """A spare lane has a negative place. Lanes from `width` on are all spare, and no exchange would move them.

    Equal keys change lanes wherever a run is sorted forwards, so even the merges that find all in order count.
    """
    for size in (1 << power for power in range(1, NETWORK_WIDTH.bit_length())):
        for stride in (1 << power for power in reversed(range(min(size, width).bit_length() - 1))):
            other_keys, other_places = (_partners(each, stride, width) for each in (keys, places))
            is_low = (lane & stride).equals(0)
            low_wins = where(is_low, keys > other_keys, other_keys > keys)
            low, high = where(is_low, places, other_places), where(is_low, other_places, places)
            stays = ((low_wins & (low >= 0)) | (high < 0)) ^ (lane & size).differs(0)
            keys, places = where(stays, keys, other_keys), where(stays, places, other_places)
    return places


SORTING: dict[str, Lowering] = {
    LEADERS: replace(reduction(_leaders, converts=False), needs_whole_row=True),
    RANKS: reduction(_ranks, converts=False),
}
