"""Drops attention masks that depend only on shapes and are either empty or causal."""

from dataclasses import replace
from typing import Literal

import torch

from compiler.ir.aten import run_graph
from compiler.ir.graph import Graph, Node, post_order
from compiler.lowering.ops.table import ATTENTION
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.phases import has_effect

Hidden = Literal["nothing", "future"]

_LARGEST_MASK = 1 << 26


def _made_from_sizes(mask: Node) -> Graph | None:
    """The subgraph that computes the mask, moved to the CPU. None if it reads an input."""
    copies: dict[Node, Node] = {}
    for node in post_order(mask, lambda node: node.operands, copies):
        if node.op == "input" or has_effect(node) or not node.is_tensor or node.type.numel > _LARGEST_MASK:
            return None
        copies[node] = node.with_operands(copies.__getitem__)
        if "device" in node.args:
            copies[node].args["device"] = torch.device("cpu")
    return Graph([], list(copies.values()), [copies[mask]])


def hidden_by(mask: Node, queries: int, keys: int) -> Hidden | None:
    """What the mask hides. None if it is neither empty nor causal, or depends on more than shapes."""
    if (graph := _made_from_sizes(mask)) is None:
        return None
    [values] = run_graph(graph, [])
    seen = values if values.dtype == torch.bool else values == 0
    if values.dtype != torch.bool and not bool((seen | values.isneginf()).all()):
        return None
    past = torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril()
    return "nothing" if bool(seen.all()) else "future" if bool((seen == past).all()) else None


def _drop_known_mask(build: Builder, node: Node) -> Node | None:
    mask = node.args["mask"]
    if mask is None or node.args["is_causal"]:
        return None
    hidden = hidden_by(mask, node.shape[-2], node.args["key"].shape[-2])
    if hidden is None:
        return None
    return build.add(replace(node, args=node.args | {"mask": None, "is_causal": hidden == "future"}))


MASK_REWRITES: dict[str, list[Rewrite]] = {ATTENTION: [_drop_known_mask]}
