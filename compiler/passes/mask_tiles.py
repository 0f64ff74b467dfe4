"""Sorts the tiles of an attention mask into full, mixed and empty, so that the kernel can skip the empty ones.

It is all ordinary reductions, so layers that share a mask share them, and those of a constant mask are folded.
`compiler.ir.attention_op` says what the kernel is given.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from compiler.ir.attention_op import EMPTY, FULL, MASK_TILE, MIXED, SHORT_SEQUENCE, hiding_depth
from compiler.ir.graph import Graph, Node, TensorType, map_operands
from compiler.ir.layout import collapsed, round_up
from compiler.ir.options import Switches
from compiler.lowering.ops.table import ATTENTION, refusal
from compiler.passes.biases import has_cached_bias
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.handwritten import ADD, WHERE, Attention, Masking, find_attention, masking_of
from compiler.passes.phases import PREPARE, phases_of
from compiler.passes.reductions import SUM
from compiler.passes.views import RESHAPE

_AMAX = "aten.amax.default"
_FEWEST_READS = 4  # Attention must read each entry of a mask this often for sorting it to pay.
_MOST_NORMS = 2048  # Each program of the attention kernel reads them all.


class _Use(NamedTuple):
    """An attention that could skip tiles."""

    mask: Hashable
    """Equal where the sorting would be shared."""
    parts: list[Node]
    rewrite: Rewrite

    @property
    def shape(self) -> torch.Size:
        return torch.broadcast_shapes((1, 1), *(part.shape for part in self.parts))


def sort_mask_tiles(graph: Graph, device: str, switches: Switches) -> dict[Node, Rewrite]:
    masks = {node: _unexpanded(node.args["mask"]) for node in graph.nodes if _may_skip(node, device)}
    uses = {node: _Use(mask, [mask], _with_hints) for node, mask in masks.items()}
    for match in find_attention(graph, device) if "attention" not in switches.disabled else ():
        if _is_long(*match.scores.shape[-2:]) and not has_cached_bias(match, device) and (masking := masking_of(match)):
            parts = [
                _unexpanded(each) for node, scores in masking.masks for each in node.operands if each is not scores
            ]
            uses[match.result] = _Use(tuple(parts), parts, partial(_handwritten_with_hints, match, masking))
    phase, reads = phases_of(graph) if uses else {}, Counter[Hashable]()
    for node, use in uses.items():
        reads[use.mask] += math.prod(node.shape[:-1]) * use.shape[-1]

    def pays(use: _Use) -> bool:
        is_prepared = max(phase[part] for part in use.parts) == PREPARE
        is_learned_bias = is_prepared and all(part.dtype != torch.bool for part in use.parts)
        is_learned_bias = is_learned_bias and math.prod(use.shape[:-2]) > 1
        return use.shape[-1] > 1 and reads[use.mask] >= _FEWEST_READS * use.shape.numel() and not is_learned_bias

    chosen = {node: use.rewrite for node, use in uses.items() if pays(use)}
    return chosen if chosen and switches.use("masked_tiles") else {}


def _is_long(queries: int, keys: int) -> bool:
    """With one block of queries, taking the keys' norms reads as much as attention itself."""
    return keys > SHORT_SEQUENCE and queries > MASK_TILE


def _may_skip(node: Node, device: str) -> bool:
    if node.op != ATTENTION or not node.args["mask"] or node.args["is_causal"] or refusal(node, device):
        return False
    key, value, mask = (node.args[name] for name in ("key", "value", "mask"))
    return _is_long(node.shape[-2], key.shape[-2]) and key.shape[:-1] == value.shape[:-1] and len(mask.shape) > 1


def _unexpanded(mask: Node) -> Node:
    while mask.op == "aten.expand.default" and len(mask.source.shape) > 1:
        mask = mask.source
    return mask


def _with_hints(build: Builder, node: Node) -> Node:
    mask = _unexpanded(node.args["mask"])
    order = _sorted(build, _tile_codes(build, mask, hiding_depth(mask.dtype)))
    norms = _key_norms(build, node.args["key"], node.args["value"])
    return build.add(replace(node, args=node.args | {"tile_order": order, "key_norms": norms}))


def _handwritten_with_hints(match: Attention, masking: Masking, build: Builder, node: Node) -> Node:
    """Its mask is what its steps make of scores that are zero."""
    norms = build.widen(_norms_by_head(build, build.rebuilt(match.scores.operands[1]), node.operands[1]))
    mask = build.full(TensorType((1, 1), (1, 1), torch.float32, node.type.device), 0.0)
    changes: list[Node] = []
    for step in masking.steps:
        op, own = step.node.op, [name for name, arg in step.node.args.items() if arg is step.scores]
        others = {name: arg for name, arg in step.node.args.items() if name not in own}
        others = map_operands(others, lambda operand: _as_term(build, build.rebuilt(operand)))
        if not step.masks:
            norms = _broadcast(build, op, torch.float32, **others, **dict.fromkeys(own, norms))
        if step.masks or changes:
            mask = _broadcast(build, op, torch.float32, **others, **dict.fromkeys(own, mask))
        if op == ADD:
            changes.append(build.compare("ne", others["other" if own == ["self"] else "self"], 0))
        elif op == WHERE:
            changes.append(_negated(build, others["condition"]) if own == ["self"] else others["condition"])
        elif step.masks:
            changes.append(others["mask"])
    changed = changes[0]
    for change in changes[1:]:
        changed = _broadcast(build, "aten.logical_or.default", torch.bool, self=changed, other=change)
    order = _sorted(build, _tile_codes(build, mask, masking.depth, build.expand(changed, mask.shape)))
    norms = build.unary("abs", norms)
    return build.add(replace(node, args=node.args | {"tile_order": order, "key_norms": norms}))


def _as_term(build: Builder, operand: Node) -> Node:
    """At its smallest, and in float32, in which the kernel adds masks up."""
    operand = build.reshape(operand, ()) if operand.type.numel == 1 else _unexpanded(operand)
    return operand if operand.dtype == torch.bool else build.cast(operand, torch.float32)


def _broadcast(build: Builder, op: str, dtype: torch.dtype, /, **args: Any) -> Node:
    shape = torch.broadcast_shapes(*(arg.shape for arg in args.values() if isinstance(arg, Node)))
    return build.make(op, shape, dtype, **args)


def _norms_by_head(build: Builder, key: Node, value: Node) -> Node:
    """For the GEMMs' operands. They are taken before the batch and the heads were merged, where that can be seen."""
    batch = key.shape[:-2]
    if key.op == value.op == RESHAPE and key.source.shape[:-2] == value.source.shape[:-2]:
        keeps_matrices = all(each.source.shape[-2:] == each.shape[-2:] for each in (key, value))
        key, value = (key.source, value.source) if keeps_matrices else (key, value)
    rank = len(key.shape)
    norms = _key_norms(build, build.permute(key, [*range(rank - 2), rank - 1, rank - 2]), value)
    return build.reshape(build.expand(norms, (*key.shape[:-2], *norms.shape[-2:])), (*batch, *norms.shape[-2:]))


def _tile_codes(build: Builder, mask: Node, depth: float, changed: Node | None = None) -> Node:
    """For each tile, its kind times the number of tiles in a row, plus its place in that row.

    `changed` says where an additive mask must be applied, if that may be where it is zero.
    """
    rank, rows = len(mask.shape), min(mask.shape[-2], MASK_TILE)
    # Padding is hidden, so a tile that reaches past the last key is never full.
    tiles = _tiled(build, mask, rows, MASK_TILE, 0 if mask.dtype == torch.bool else -math.inf)
    if mask.dtype == torch.bool:
        marks, most = build.cast(tiles, torch.int64), 1
    else:
        hidden = build.compare("le", tiles, _tiled(build, _hiding_limit(build, mask, depth), rows, 1, 0))
        seen = _negated(build, hidden)  # As NaN is.
        zero = _negated(build, _tiled(build, changed, rows, MASK_TILE, 1)) if changed else build.compare("eq", tiles, 0)
        marks, most = build.binary("add", build.cast(seen, torch.int64), build.cast(zero, torch.int64)), 2
    totals = build.reduce(SUM, marks, [rank - 1, rank + 1])
    count = tiles.shape[-2]
    totals = build.reshape(totals, (*tiles.shape[:-3], count))
    codes = build.full(totals.type, MIXED * count)
    for kind, total in ((EMPTY, 0), (FULL, most * rows * MASK_TILE)):
        codes = _filled(build, codes, build.compare("eq", totals, total), kind * count)
    return build.binary("add", codes, build.arange(count, mask.type.device))


def _hiding_limit(build: Builder, mask: Node, depth: float) -> Node:
    """The largest entry that hides a key, for each row. A row of nothing but very low numbers still averages."""
    peak = build.reduce(_AMAX, mask, [len(mask.shape) - 1])
    return _filled(build, build.full(peak.type, -math.inf), build.compare("ge", peak, -depth / 4), -depth)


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
    ranks = build.reduce(SUM, build.cast(build.compare("lt", across, down), torch.int64), last)
    ranks = build.expand(build.reshape(ranks, (*batch, 1, count)), square)
    elsewhere = build.compare("ne", ranks, build.reshape(build.arange(count, codes.type.device), (count, 1)))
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


def _negated(build: Builder, node: Node) -> Node:
    return build.make("aten.logical_not.default", node.shape, torch.bool, node)


def _filled(build: Builder, node: Node, condition: Node, number: float) -> Node:
    return build.make("aten.masked_fill.Scalar", node.shape, node.dtype, node, condition, number)
