"""Replaces a bucket's deferred attention with the ops that torch runs for those sizes, as in a graph of fixed sizes."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from compiler.capture.aten_tracing import lower, lower_with_backward
from compiler.capture.fx_import import import_fx
from compiler.ir.aten import is_random
from compiler.ir.graph import Graph, Node, TensorType, post_order
from compiler.ir.layout import allocate
from compiler.ir.options import Switches
from compiler.padding.backward_attention import BACKWARD, FORWARD, OPERANDS
from compiler.passes.builder import Builder
from compiler.support.autocast import NO_AUTOCAST, autocasting


def with_library_attention(graph: Graph, device: str) -> Graph:
    """This traces each distinct attention, and may raise an `UnsupportedGraphError`."""
    replaced = [node for node in graph.nodes if node.op == FORWARD or _is_gradient(node)]
    if not replaced:
        return graph
    trace = functools.cache(_trace)
    kept: dict[Node, tuple[Graph, dict[Node, Node]]] = {}

    def forward(build: Builder, node: Node) -> Node:
        options = (node.args[name] for name in ("dropout_p", "is_causal", "scale", "enable_gqa"))
        traced = trace(tuple(each.type for each in _operands(node)), tuple(node.args["wanted"]), *options)
        values = dict(zip(traced.inputs, _operands(node), strict=False))
        result = _inline(build, traced.outputs[0], values)
        kept[result] = (
            traced,
            {inner: outer for inner, outer in values.items() if inner.op != "input" and is_random(inner)},
        )
        return result

    @functools.cache  # Its gradients share one run of the library's op.
    def backward(node: Node) -> tuple[Graph, dict[Node, Node]]:
        """What the forward pass did not draw is derived from this pass's operands, which a checkpoint may recompute."""
        result = node.args["result"]
        while result not in kept:  # It may have been aliased, recalled or masked.
            result = result.args.get("self") or result.source
        traced, values = kept[result]
        return traced, values | dict(zip(traced.inputs, [*_operands(node), node.args["gradient"]], strict=True))

    def gradient(build: Builder, part: Node) -> Node:
        traced, values = backward(part.source)
        return _inline(build, traced.outputs[1 + part.args["index"]], values)

    rewrites = {node: forward if node.op == FORWARD else gradient for node in replaced}
    return Builder(device, Switches(), {}).rebuild(graph, rewrites)


def _is_gradient(node: Node) -> bool:
    return node.op == "getitem" and node.source.op == BACKWARD


def _operands(node: Node) -> list[Node]:
    return [node.args[name] for name in OPERANDS if node.args[name] is not None]


def _inline(build: Builder, root: Node, values: dict[Node, Node]) -> Node:
    for node in post_order(root, lambda node: node.operands, values):
        copy = node.with_operands(values.__getitem__)
        copy.origin = build.origin
        values[node] = build.add(copy)
    return values[root]


def _trace(types: tuple[TensorType, ...], wanted: tuple[bool, ...], *options: Any) -> Graph:
    """It takes the operands and the result's gradient, and returns the result and the gradients that are `wanted`."""
    graph = fx.Graph()
    operands = [graph.placeholder(name) for name in OPERANDS[: len(types)]]
    graph.output([graph.call_function(_attend, (*options, *operands))])
    module = fx.GraphModule({}, graph)
    with torch.inference_mode(False), autocasting(NO_AUTOCAST):
        tensors = [allocate(each, torch.device(each.device)) for each in types]
        tensors = list(map(Tensor.requires_grad_, tensors, wanted))
        traced = lower_with_backward(module, tensors) if any(wanted) else lower(module, tensors)
    assert traced is not None
    output = traced.graph.graph.output_node()
    ends: list[Any] = [end for end in output.args[0] if end is not None]  # type: ignore[union-attr]
    with traced.graph.graph.inserting_before(output):  # A view would stand for its base.
        copies = [traced.graph.graph.call_function(torch.ops.aten.clone.default, (end,)) for end in ends]
    for copy, end in zip(copies, ends, strict=True):
        copy.meta = end.meta
    output.args = (copies,)
    return import_fx(traced.graph, ()).graph


def _attend(
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
) -> Tensor:
    # Where flash attention cannot run, torch may hold every score of grouped keys. Dropout needs eager's backend.
    if enable_gqa and query.is_cuda and not dropout_p and (mask is not None or query.itemsize > 2):
        key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value))
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
