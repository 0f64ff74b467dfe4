"""Runs the rewrites: first those of single ops, then the passes that look at the whole graph."""

from dataclasses import replace

import torch

from compiler.ir.aten import is_random
from compiler.ir.graph import Graph, Node
from compiler.ir.layout import densified
from compiler.ir.options import Switches
from compiler.lowering.ops.table import refusal
from compiler.passes.biases import shrink_gathered_biases
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.cats import join_projections
from compiler.passes.convolution_backward import CONVOLUTION_BACKWARD_REWRITES
from compiler.passes.folding import fold_batch_norms
from compiler.passes.gemm import GEMM_REWRITES
from compiler.passes.gemv import split_layer_norms
from compiler.passes.heads import HEAD_REWRITES, align_heads
from compiler.passes.long_rows import LONG_ROW_REWRITES
from compiler.passes.lookups import BAG_REWRITES, LOOKUP_REWRITES
from compiler.passes.mask_tiles import sort_mask_tiles
from compiler.passes.masks import MASK_REWRITES
from compiler.passes.norms import NORM_REWRITES
from compiler.passes.one_query import ONE_QUERY_REWRITES, bound_keys
from compiler.passes.parts import PART_REWRITES
from compiler.passes.projections import regroup_projections
from compiler.passes.reductions import REDUCTION_REWRITES
from compiler.passes.rematerialization import rematerialize
from compiler.passes.sorts import SORT_REWRITES
from compiler.passes.training_layouts import TRAINING_LAYOUT_REWRITES
from compiler.passes.training_norms import TRAINING_NORM_REWRITES
from compiler.passes.views import VIEW_REWRITES


def _merged(*tables: dict[str, list[Rewrite]]) -> dict[str, list[Rewrite]]:
    return {op: [rewrite for table in tables for rewrite in table.get(op, ())] for op in set().union(*tables)}


REWRITES = _merged(
    VIEW_REWRITES,
    NORM_REWRITES,
    PART_REWRITES,
    REDUCTION_REWRITES,
    LONG_ROW_REWRITES,
    GEMM_REWRITES,
    MASK_REWRITES,
    ONE_QUERY_REWRITES,
    HEAD_REWRITES,
    LOOKUP_REWRITES,
)
_TRAINING_REWRITES = _merged(TRAINING_NORM_REWRITES, CONVOLUTION_BACKWARD_REWRITES, TRAINING_LAYOUT_REWRITES, REWRITES)


def simplify(graph: Graph, device: str, switches: Switches, frozen: bool, owns_cache: bool = False) -> Graph:
    def rewritten(graph: Graph, replacements: dict[Node, Rewrite]) -> Graph:
        return Builder(device, switches, REWRITES).rebuild(graph, replacements) if replacements else graph

    rewrites = _TRAINING_REWRITES if graph.has_backward else _merged(REWRITES, BAG_REWRITES, SORT_REWRITES)
    graph = Builder(device, switches, rewrites).rebuild(_pin_layouts(graph, device))
    if graph.has_backward:
        graph = rematerialize(graph, device, switches)
    else:  # A backward pass reads the very weights and results that these replace.
        graph = rewritten(graph, fold_batch_norms(graph, switches, frozen))
        graph = rewritten(graph, align_heads(graph, switches))
        graph = rewritten(graph, regroup_projections(graph, device, switches))
        graph = rewritten(graph, split_layer_norms(graph, device, switches))
        graph = rewritten(graph, join_projections(graph, device, switches))
        graph = rewritten(graph, shrink_gathered_biases(graph, device, switches))
        graph = rewritten(graph, sort_mask_tiles(graph, device, switches))
        graph = rewritten(graph, bound_keys(graph, device, switches) if owns_cache else {})
    graph.verify()
    return graph


def _pin_layouts(graph: Graph, device: str) -> Graph:
    """Fixes the strides of outputs and of the operands of ATen fallbacks. Fusion may choose all other layouts."""
    nodes: list[Node] = []
    copies = {node: node for node in graph.inputs}

    def pinned(node: Node, strides: tuple[int, ...]) -> Node:
        if node.dtype == torch.uint64 and node.type.numel <= 2:  # A random seed, for which no kernel could be made.
            return copies[node]
        args = {"source": copies[node], "strides": list(strides)}
        nodes.append(Node("nbtune.restride", args, replace(node.type, strides=strides), node.origin))
        return nodes[-1]

    for node in graph.nodes:
        has_parts = isinstance(node.result, tuple) and not is_random(node) and "attention" not in node.op
        may_be_rewritten = node.op in _TRAINING_REWRITES or has_parts
        sees_memory = "as_strided" in node.op  # Its rewrite may not apply, and then its base's layout matters.
        if (may_be_rewritten and not sees_memory) or not refusal(node, device):
            copies[node] = node.with_operands(copies.__getitem__)
        else:
            copies[node] = node.with_operands(lambda operand: pinned(operand, operand.type.strides))
        nodes.append(copies[node])
    outputs = [pinned(output, densified(output.shape, output.type.strides)) for output in graph.outputs]
    return Graph(graph.inputs, nodes, outputs)
