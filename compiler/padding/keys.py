"""Where attention's keys and values are masked.

Their padding gets a weight of zero, so it need only be finite. A mask just before attention would be a kernel of its
own. One before the projections joins the kernel of the norm that feeds them, and leaves the GEMM as it is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compiler.ir.graph import Graph, Node
from compiler.lowering.ops.table import ATTENTION


def _ops(names: str) -> set[str]:
    return {f"aten.{name if '.' in name else name + '.default'}" for name in names.split()}


_KEEP_ROWS = {"nbtune.cast", *_ops("view _unsafe_view reshape expand clone alias detach _to_copy")}
_MOVES = _KEEP_ROWS | _ops("permute t transpose.int unsqueeze squeeze.dim squeeze.dims")
_CUTS = _ops("slice.Tensor select.int split.Tensor split_with_sizes unbind.int")
_PROJECTIONS = {"aten.mm.default": "self", "aten.addmm.default": "mat1"}

Varies = Callable[[Any], bool]


def is_softmax(weights: Node) -> bool:
    """Along the last axis. Then the padding of each row is zero, unless the whole row is NaN."""
    while weights.op in _KEEP_ROWS and weights.source.shape[-1:] == weights.shape[-1:]:
        weights = weights.source
    is_rows = weights.op in _ops("_softmax _safe_softmax")
    return is_rows and weights.args["dim"] in (-1, len(weights.shape) - 1)


def masked_early(graph: Graph, varies: Varies) -> set[Node]:
    """The nodes of a symbolic graph to mask as soon as they are computed."""
    operands = []
    for node in graph.nodes:
        if node.op == ATTENTION:
            operands += [node.args["key"], node.args["value"]]
        elif node.op in _ops("mm bmm") and is_softmax(node.source):
            operands.append(node.args["mat2"])
    return {origin(each, varies) for each in operands if varies(each.shape[-2])}


def origin(node: Node, varies: Varies) -> Node:
    """The node of a symbolic graph that it is made from by views, and by one projection at most."""
    is_projected = False
    while True:
        whole = node.source if node.op == "getitem" else node
        if whole.op in _PROJECTIONS and not is_projected:
            rows = whole.args[_PROJECTIONS[whole.op]]
            if varies(
                [each.type if isinstance(each, Node) else each for each in whole.args.values() if each is not rows]
            ):
                return node
            node, is_projected = rows, True
        elif whole.op in _MOVES or (whole.op in _CUTS and not _cuts_padding(whole, varies)):
            node = whole.source
        else:
            return node


def _cuts_padding(cut: Node, varies: Varies) -> bool:
    """Whether true elements may become padding."""
    if cut.is_tensor and cut.shape == cut.source.shape:
        return False
    return varies([cut.source.shape[cut.args["dim"]], *cut.args.values()])


def is_made_from(node: Node, masked: Node) -> bool:
    """For the static graph, where a reshape may have become a lookup, which copies true values to the padding."""
    while node is not masked and (node.op in _MOVES or node.op in _CUTS or node.op in _PROJECTIONS):
        node = node.args[_PROJECTIONS[node.op]] if node.op in _PROJECTIONS else node.source
    return node is masked
