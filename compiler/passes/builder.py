"""Rebuilds a graph node by node, with rewrites, common subexpression elimination and dead code elimination."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from compiler.ir.aten import parameters
from compiler.ir.graph import Graph, Node, Origin, TensorType
from compiler.ir.layout import collapsed, dense_strides, resized
from compiler.ir.options import Switches
from compiler.passes.phases import has_effect
from compiler.support.pacing import give_way

Rewrite = Callable[["Builder", Node], Node | None]
"""Gives what replaces a node, or None to keep it. The node's operands are already rewritten."""


class Builder:
    """`rewrites` are keyed by op, or by `*` for every op. They also apply to the nodes that a rewrite makes."""

    def __init__(self, device: str, switches: Switches, rewrites: Mapping[str, Sequence[Rewrite]]) -> None:
        self.device, self.switches, self._rewrites = device, switches, rewrites
        self.origin = Origin()
        self._nodes: dict[Any, Node] = {}
        self._rebuilt: dict[Node, Node] = {}
        self._replacements: Mapping[Node, Rewrite] = {}

    def rebuild(self, graph: Graph, replacements: Mapping[Node, Rewrite] | None = None) -> Graph:
        """`replacements` are rewrites for single nodes, chosen by a look at the whole graph."""
        self._rebuilt, self._replacements = {node: node for node in graph.inputs}, replacements or {}
        for node in graph.nodes:
            give_way()
            self.rebuilt(node)
        return self.finish(graph.inputs, [self._rebuilt[output] for output in graph.outputs])

    def finish(self, inputs: list[Node], outputs: list[Node]) -> Graph:
        return without_dead_nodes(Graph(inputs, list(self._nodes.values()), outputs))

    def rebuilt(self, node: Node) -> Node:
        """What a node of the old graph has become. A rewrite may ask for one that comes later."""
        if node not in self._rebuilt:
            copy, origin = node.with_operands(self.rebuilt), self.origin
            self.origin = node.origin
            replacement = self._replacements[node](self, copy) if node in self._replacements else None
            self._rebuilt[node], self.origin = replacement or self.add(copy), origin
        return self._rebuilt[node]

    def add(self, node: Node) -> Node:
        """Adds a node. Returns its rewritten form, an equal node that exists already, or the node itself."""
        for rewrite in (*self._rewrites.get("*", ()), *self._rewrites.get(node.op, ())):
            if (replacement := rewrite(self, node)) is not None:
                return replacement
        key = node if has_effect(node) else (node.op, _hashable(list(node.args.values())))
        return self._nodes.setdefault(key, node)

    def make(self, op: str, shape: Sequence[int], result_dtype: torch.dtype, /, *args: Any, **keywords: Any) -> Node:
        """Adds an op. ATen's are given arguments as in a call, and ignore unknown keywords. Ours need keywords."""
        if op.startswith("aten."):
            given = dict(zip((parameter.name for parameter in parameters(op)), args, strict=False)) | keywords
            keywords = {
                parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters(op)
            }
        tensors = Node(op, keywords, None).operands
        device = keywords["device"].type if keywords.get("device") else tensors[0].type.device
        result = TensorType(tuple(shape), dense_strides(shape), result_dtype, device)
        return self.add(Node(op, keywords, result, self.origin))

    def reshape(self, node: Node, shape: Sequence[int]) -> Node:
        return self.make("aten.reshape.default", shape, node.dtype, node, list(shape))

    def permute(self, node: Node, dims: Sequence[int]) -> Node:
        return self.make("aten.permute.default", [node.shape[dim] for dim in dims], node.dtype, node, list(dims))

    def expand(self, node: Node, shape: Sequence[int]) -> Node:
        return self.make("aten.expand.default", shape, node.dtype, node, list(shape))

    def slice(self, node: Node, dim: int, start: int, stop: int, step: int = 1) -> Node:
        shape = resized(node.shape, dim, len(range(start, stop, step)))
        return self.make("aten.slice.Tensor", shape, node.dtype, node, dim, start, stop, step)

    def cat(self, nodes: Sequence[Node], dim: int) -> Node:
        shape = resized(nodes[0].shape, dim, sum(node.shape[dim] for node in nodes))
        return self.make("aten.cat.default", shape, nodes[0].dtype, list(nodes), dim)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if node.dtype == dtype else self.make("nbtune.cast", node.shape, dtype, source=node, dtype=dtype)

    def widen(self, node: Node) -> Node:
        """Casts to float32, unless it is wider already."""
        return self.cast(node, torch.promote_types(node.dtype, torch.float32))

    def full(self, like: TensorType, value: Any) -> Node:
        where = {"dtype": like.dtype, "device": torch.device(like.device)}
        return self.make("aten.full.default", like.shape, like.dtype, list(like.shape), value, **where)

    def moved(self, node: Node, device: str) -> Node:
        if node.type.device == device:
            return node
        return self.make("aten._to_copy.default", node.shape, node.dtype, node, device=torch.device(device))

    def arange(self, count: int, device: str) -> Node:
        where = {"dtype": torch.int64, "device": torch.device(device)}
        return self.make("aten.arange.start_step", (count,), torch.int64, 0, count, 1, **where)

    def unary(self, name: str, node: Node) -> Node:
        """A pointwise op that keeps its operand's dtype."""
        return self.make(f"aten.{name}.default", node.shape, node.dtype, node)

    def binary(self, name: str, left: Node, right: Node | float, **options: Any) -> Node:
        """A pointwise op whose result has the shape and type of `left`."""
        return self.make(f"aten.{name}.Tensor", left.shape, left.dtype, left, right, **options)

    def compare(self, name: str, left: Node, right: Node | float) -> Node:
        """Booleans in the shape of `left`."""
        op = f"aten.{name}.{'Tensor' if isinstance(right, Node) else 'Scalar'}"
        return self.make(op, left.shape, torch.bool, left, right)

    def reduce(self, op: str, node: Node, dims: Sequence[int]) -> Node:
        """A reduction that keeps its source's rank and dtype. A variance is the biased one."""
        return self.make(op, collapsed(node.shape, dims), node.dtype, node, list(dims), keepdim=True, correction=0)


def _hashable(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return value if isinstance(value, Node) else repr(value)  # Tells 1, 1.0 and True apart.


def without_dead_nodes(graph: Graph) -> Graph:
    live = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node in live or has_effect(node):
            live.update([node, *node.operands])
    return Graph(graph.inputs, [node for node in graph.nodes if node in live], graph.outputs)
