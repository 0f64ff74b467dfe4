"""Pads a whole graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from compiler.ir.graph import Graph, Node, map_operands
from compiler.ir.layout import densified
from compiler.ir.sizes import Point, Size
from compiler.padding.dims import PARTS, Padded, compact_dims
from compiler.padding.keys import masked_early
from compiler.padding.padder import NoRule, Padder
from compiler.padding.strided import STRIDED_RULES
from compiler.padding.table import rule_for
from compiler.support.pacing import give_way


@dataclass(frozen=True)
class PaddedGraph:
    graph: Graph
    """It takes the symbolic graph's inputs, and then a vector for each of `numbers`. All of them, and its outputs,
    have their true elements first along each dimension."""
    numbers: tuple[tuple[Size, ...], ...]
    conditions: tuple[Size, ...]
    """It is right for the sizes that satisfy these, and the symbolic graph's own."""


def pad(graph: Graph, bucket: Point, padded: frozenset[int], device: str, probes: Sequence[Point]) -> PaddedGraph:
    """The symbols that are not `padded` are fixed at the bucket's values. May raise `NoRule`.

    `probes` are a few smaller sizes that the result is to serve.
    """
    padder, values = Padder(bucket, padded, device, probes), dict[Node, Padded]()
    early = masked_early(graph, padder.varies)

    def record(node: Node, value: Padded) -> None:
        values[node] = _bounded(padder, node, value)
        if node in early:
            values[node] = padder.masked(value, 0)
            padder.masked_early[node] = values[node].node

    inputs = []
    for node in graph.inputs:
        found = bucket(node.type)
        made = Node("input", dict(node.args), replace(found, strides=densified(found.shape, found.strides)))
        inputs.append(made)
        record(node, Padded(made, compact_dims(node.result)))
    for node in graph.nodes:
        give_way()
        padder.build.origin = node.origin
        args = SimpleNamespace(**map_operands(node.args, lambda operand: padder.latest(values[operand])))
        try:
            record(node, _apply_rule(padder, node, args))
        except NoRule:
            raise
        except Exception as error:  # A rule that fails costs the padding, and not the user's call.
            raise padder.refuse(node, _sizes_of(node)) from error
    outputs = [_as_output(padder, node, values[node]) for node in graph.outputs]
    used = [dtype for dtype, numbers in padder.numbers.items() if numbers]
    for dtype in used:
        padder.inputs[dtype].result = replace(padder.inputs[dtype].type, shape=(len(padder.numbers[dtype]),))
    inputs += [padder.inputs[dtype] for dtype in used]
    numbers = tuple(tuple(padder.numbers[dtype]) for dtype in used)
    return PaddedGraph(padder.build.finish(inputs, outputs), numbers, tuple(padder.conditions))


def _apply_rule(padder: Padder, node: Node, args: Any) -> Padded:
    if node.op == "getitem" and args.source.node.op != PARTS:
        return padder.same(node, args, args.source.dims[args.index])
    if node.op == "getitem":
        if isinstance(part := args.source.node.args[PARTS][args.index], Exception):
            raise part
        return part
    sizes = _sizes_of(node)
    if not padder.varies(sizes) and node.op not in STRIDED_RULES:
        return padder.same(node, args)
    if rule := rule_for(node):
        return rule(padder, node, args)
    raise padder.refuse(node, sizes)


def _sizes_of(node: Node) -> list[Any]:
    return [*(operand.result for operand in node.operands), node.result, *node.args.values()]


def _bounded(padder: Padder, node: Node, value: Padded) -> Padded:
    """A derived size need not grow with its symbols, so each is checked against its room."""
    if node.is_tensor:
        assert value.node.shape == padder.at(node.shape), f"{node.op} was padded to the wrong shape"
        for size in {*node.shape, *(factor for dim in value.dims for factor in dim)}:
            padder.require("le", size, padder.at(size))
            padder.require("ge", size, min(padder.at(size), 1))
    return value


def _as_output(padder: Padder, node: Node, value: Padded) -> Node:
    """A node of its own, with eager's layout."""
    return padder.make("aten.alias.default", node.type, value.dims, padder.compact(value)).node
