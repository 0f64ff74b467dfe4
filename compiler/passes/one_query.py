"""Attention for one new token: heads that share keys are read as one, and only the keys that exist are visited."""

from __future__ import annotations

from dataclasses import replace

import torch

from compiler.ir.attention_op import MASK_TILE, hiding_depth
from compiler.ir.graph import Graph, Node
from compiler.ir.options import Switches
from compiler.lowering.ops.table import ATTENTION, refusal
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.heads import unrepeated


def _heads_as_queries(build: Builder, node: Node) -> Node | None:
    """The query heads of a group become the rows of one head, so that its keys are read once."""
    query, key, value, mask = (node.args[name] for name in ("query", "key", "value", "mask"))
    if len(node.shape) != 4 or node.shape[2] != 1 or node.args["is_causal"] or refusal(node, build.device):
        return None
    if (shared_key := unrepeated(key)) and (shared_value := unrepeated(value)):
        key, value = (build.reshape(each, (*each.shape[:2], *each.shape[3:])) for each in (shared_key, shared_value))
    batch, heads, groups = node.shape[0], node.shape[1], key.shape[1]
    if query.shape[:2] != (batch, heads) or value.shape[1] != groups or groups == heads or heads % groups:
        return None
    rows = (groups, heads // groups)
    if mask and len(mask.shape) > 2 and mask.shape[-3] > 1:
        mask = build.reshape(mask, (*mask.shape[:-3], *rows, mask.shape[-1]))
    args = node.args | {"query": build.reshape(query, (batch, *rows, query.shape[3])), "key": key, "value": value}
    folded = build.make(ATTENTION, (batch, *rows, node.shape[3]), node.dtype, **args | {"mask": mask})
    return build.reshape(folded, node.shape)


ONE_QUERY_REWRITES: dict[str, list[Rewrite]] = {ATTENTION: [_heads_as_queries]}


def bound_keys(graph: Graph, device: str, switches: Switches) -> dict[Node, Rewrite]:
    """Only for a KV cache of our own: in eager, its hidden slots would not be there at all."""
    found = [node for node in graph.nodes if node.op == ATTENTION and not refusal(node, device) and _may_skip(node)]
    return dict.fromkeys(found, _with_range) if found and switches.use("masked_tiles") else {}


def _may_skip(node: Node) -> bool:
    mask, keys = node.args["mask"], node.args["key"].shape[-2]
    if not mask or node.args["is_causal"] or not len(mask.shape) == len(node.shape) == 4:
        return False
    return node.shape[2] <= MASK_TILE < keys == mask.shape[3]


def _with_range(build: Builder, node: Node) -> Node:
    mask = node.args["mask"]
    keys, shape = mask.shape[3], mask.shape
    if mask.dtype == torch.bool:
        hidden = build.unary("logical_not", mask)
    else:
        hidden = build.compare("le", mask, -hiding_depth(mask.dtype))
    places = build.expand(build.arange(keys, mask.type.device), shape)
    first, last = (
        build.reduce(op, build.make("aten.masked_fill.Scalar", shape, places.dtype, places, hidden, none), [1, 2, 3])
        for op, none in (("aten.amin.default", keys), ("aten.amax.default", -1))
    )
    return build.add(replace(node, args=node.args | {"first_key": first, "last_key": last}))
