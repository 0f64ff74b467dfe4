"""Sorts the tiles of an attention mask into full, mixed and empty, so that the kernel can skip the empty ones.

It is all ordinary reductions, so layers that share a mask share them, and those of a constant mask are folded.
`compiler.ir.attention_op` says what the kernel is given.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

import torch

from compiler.ir.attention_op import EMPTY, FULL, MASK_TILE, MIXED, SHORT_SEQUENCE, hiding_depth
from compiler.ir.graph import Graph, Node
from compiler.ir.layout import collapsed, round_up
from compiler.ir.options import Switches
from compiler.lowering.ops.table import ATTENTION, refusal
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.phases import PREPARE, phases_of
from compiler.passes.reductions import SUM

_AMAX = "aten.amax.default"
_FEWEST_READS = 4  # Attention must read each entry of a mask this often for sorting it to pay.
_MOST_NORMS = 2048  # Each program of the attention kernel reads them all.


def sort_mask_tiles(graph: Graph, device: str, switches: Switches) -> dict[Node, Rewrite]:
    masks = {node: _unexpanded(node.args["mask"]) for node in graph.nodes if _may_skip(node, device)}
    phase, reads = phases_of(graph) if masks else {}, Counter[Node]()
    for node, mask in masks.items():
        reads[mask] += math.prod(node.shape[:-1]) * mask.shape[-1]

    def pays(mask: Node) -> bool:
        is_learned_bias = phase[mask] == PREPARE and mask.dtype != torch.bool and math.prod(mask.shape[:-2]) > 1
        return mask.shape[-1] > 1 and reads[mask] >= _FEWEST_READS * mask.type.numel and not is_learned_bias

    chosen = [node for node, mask in masks.items() if pays(mask)]
    return dict.fromkeys(chosen, _with_hints) if chosen and switches.use("masked_tiles") else {}


def _may_skip(node: Node, device: str) -> bool:
    if node.op != ATTENTION or not node.args["mask"] or node.args["is_causal"] or refusal(node, device):
        return False
    key, value, mask = (node.args[name] for name in ("key", "value", "mask"))
    # With one block of queries, taking the keys' norms reads as much as attention itself.
    is_long = key.shape[-2] > SHORT_SEQUENCE and node.shape[-2] > MASK_TILE
    return is_long and key.shape[:-1] == value.shape[:-1] and len(mask.shape) > 1


def _unexpanded(mask: Node) -> Node:
    while mask.op == "aten.expand.default" and len(mask.source.shape) > 1:
        mask = mask.source
    return mask


def _with_hints(build: Builder, node: Node) -> Node:
    order = _sorted(build, _tile_codes(build, _unexpanded(node.args["mask"])))
    norms = _key_norms(build, node.args["key"], node.args["value"])
    return build.add(replace(node, args=node.args | {"tile_order": order, "key_norms": norms}))


def _tile_codes(build: Builder, mask: Node) -> Node:
    """For each tile, its kind times the number of tiles in a row, plus its place in that row."""
    rank, rows = len(mask.shape), min(mask.shape[-2], MASK_TILE)
    # Padding is hidden, so a tile that reaches past the last key is never full.
    tiles = _tiled(build, mask, rows, MASK_TILE, 0 if mask.dtype == torch.bool else -math.inf)
    if mask.dtype == torch.bool:
        marks, most = build.cast(tiles, torch.int64), 1
    else:
        hidden = _compare(build, "le.Tensor", tiles, _tiled(build, _hiding_limit(build, mask), rows, 1, 0))
        seen = build.make("aten.logical_not.default", hidden.shape, torch.bool, hidden)  # As NaN is.
        zero = _compare(build, "eq.Scalar", tiles, 0)
        marks, most = build.binary("add", build.cast(seen, torch.int64), build.cast(zero, torch.int64)), 2
    totals = build.reduce(SUM, marks, [rank - 1, rank + 1])
    count = tiles.shape[-2]
    totals = build.reshape(totals, (*tiles.shape[:-3], count))
    codes = build.full(totals.type, MIXED * count)
    for kind, total in ((EMPTY, 0), (FULL, most * rows * MASK_TILE)):
        codes = _filled(build, codes, _compare(build, "eq.Scalar", totals, total), kind * count)
    return build.binary("add", codes, _arange(build, count, mask))


def _hiding_limit(build: Builder, mask: Node) -> Node:
    """The largest entry that hides a key, for each row. A row of nothing but very low numbers still averages."""
    depth = hiding_depth(mask.dtype)
    peak = build.reduce(_AMAX, mask, [len(mask.shape) - 1])
    return _filled(build, build.full(peak.type, -math.inf), _compare(build, "ge.Scalar", peak, -depth / 4), -depth)


def _tiled(build: Builder, matrix: Node, rows: int, columns: int, fill: float) -> Node:
    *batch, height, width = matrix.shape
    tall, wide = round_up(height, rows), round_up(width, columns)
    padding = [0, wide - width, 0, tall - height]
    padded = build.make("aten.constant_pad_nd.default", (*batch, tall, wide), matrix.dtype, matrix, padding, fill)
    return build.reshape(padded, (*batch, tall // rows, rows, wide // columns, columns))


def _sorted(build: Builder, codes: Node) -> Node:
    """Sorts rows of distinct integers: each one's rank is the number of smaller ones."""
    *batch, count = codes.shape
    square, last = (*batch, count, count), [len(batch) + 1]
    across, down = build.reshape(codes, (*batch, 1, count)), build.reshape(codes, (*batch, count, 1))
    across = build.expand(across, square)
    ranks = build.reduce(SUM, build.cast(_compare(build, "lt.Tensor", across, down), torch.int64), last)
    ranks = build.expand(build.reshape(ranks, (*batch, 1, count)), square)
    elsewhere = _compare(build, "ne.Tensor", ranks, build.reshape(_arange(build, count, codes), (count, 1)))
    return build.reshape(build.reduce(SUM, _filled(build, across, elsewhere, 0), last), codes.shape)


def _key_norms(build: Builder, key: Node, value: Node) -> Node:
    rank = len(key.shape)
    dims = [rank - 3, rank - 1] if rank > 3 else [rank - 1]  # A token's heads usually lie side by side.
    keys, values = (
        build.make("aten.linalg_vector_norm.default", collapsed(each.shape, dims), each.dtype, each, 2, dims, True)
        for each in (key, value)
    )
    norms = build.binary("add", keys, build.binary("mul", values, 0.0))
    return build.reduce(_AMAX, norms, [rank - 2]) if key.shape[-2] > _MOST_NORMS else norms


def _compare(build: Builder, overload: str, left: Node, right: Node | float) -> Node:
    return build.make(f"aten.{overload}", left.shape, torch.bool, left, right)


def _filled(build: Builder, node: Node, condition: Node, number: float) -> Node:
    return build.make("aten.masked_fill.Scalar", node.shape, node.dtype, node, condition, number)


def _arange(build: Builder, count: int, beside: Node) -> Node:
    where = {"dtype": torch.int64, "device": torch.device(beside.type.device)}
    return build.make("aten.arange.start_step", (count,), torch.int64, 0, count, 1, **where)
