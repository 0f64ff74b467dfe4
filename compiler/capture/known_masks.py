"""Takes masks that are made from sizes alone out of a training graph's attention, before torch chooses its backend.

Models make them only while they are traced. With one, torch may choose a slower backend, which draws other dropout.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor, fx

from compiler.capture.fx_graphs import copied
from compiler.capture.fx_import import import_fx
from compiler.capture.tracing_private import functionalize
from compiler.ir.graph import post_order
from compiler.passes.masks import Hidden, hidden_by
from compiler.support.torch_private import version_of

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def without_known_masks(module: fx.GraphModule) -> fx.GraphModule:
    module = copied(module)
    judge = functools.cache(_hidden_by)  # All layers share one mask.
    for node in module.graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention):
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
        query, key, mask = (_example(given.get(name)) for name in ("query", "key", "attn_mask"))
        if query is None or key is None or mask is None or given.get("is_causal"):
            continue
        if hidden := judge(given["attn_mask"], query.size(-2), key.size(-2)):
            node.args, node.kwargs = (), given | {"attn_mask": None, "is_causal": hidden == "future"}
    module.recompile()
    return module


def _example(node: object) -> Tensor | None:
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return value if isinstance(value, Tensor) else None


def _hidden_by(mask: fx.Node, queries: int, keys: int) -> Hidden | None:
    ancestors: set[fx.Node] = set()
    for node in post_order(mask, lambda node: node.all_input_nodes, ancestors):
        example = _example(node)
        if node.op not in ("call_function", "call_method") or example is None or version_of(example):
            return None
        ancestors.add(node)
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in sorted(ancestors):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([graph.call_method("clone", (copies[mask],))])
    with torch.no_grad():
        traced = functionalize(fx.GraphModule({}, graph), [], {})
    return hidden_by(import_fx(traced.graph, ()).graph.outputs[0], queries, keys)
