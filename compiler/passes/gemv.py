"""Finds the projections of a lone row, as in a decoding step, and the norms that their kernels take in."""

from __future__ import annotations

from collections.abc import Container, Mapping

from compiler.ir.graph import Graph, Node, sources_of
from compiler.ir.options import Switches
from compiler.lowering.ops.reductions import LONGEST_TILE, normalized_dims
from compiler.lowering.ops.table import PROJECTIONS, is_trivial, kind_of, refusal
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.narrow_weights import widening_ops
from compiler.passes.parts import moments, normalize
from compiler.passes.phases import RUN, phases_of

FEW_ROWS = 4
"""Up to here, multiplying without tensor cores keeps up with memory."""
DEEPEST = 8 * LONGEST_TILE
_STATISTICS = ("aten.mean.dim", "aten.sum.dim_IntList", "aten.var.correction", "aten.linalg_vector_norm.default")


def find_gemvs(graph: Graph, device: str, switches: Switches, phase: Mapping[Node, int]) -> set[Node]:
    """The products of one row and a weight."""
    if graph.has_backward or "gemv" in switches.disabled:
        return set()
    rows = (node for node in graph.nodes if node.op in PROJECTIONS and node.shape[0] == 1 and not refusal(node, device))
    weighted = (node for node in rows if phase[node.operands[-1]] < phase[node.operands[-2]] or widening_ops(node))
    return {node for node in weighted if _depth(node) <= DEEPEST}


def _depth(gemv: Node) -> int:
    return gemv.operands[-2].shape[-1]


def split_layer_norms(graph: Graph, device: str, switches: Switches) -> dict[Node, Rewrite]:
    """Into statistics and a pointwise op, so that a GEMV can normalise its row piece by piece."""
    norms = set()
    for gemv in find_gemvs(graph, device, switches, phases_of(graph)):
        node = gemv.operands[-2]
        while kind_of(node) == "view":
            node = node.source
        if node.op == "aten.layer_norm.default" and node.type.numel == _depth(gemv) and not refusal(node, device):
            norms.add(node)
    return dict.fromkeys(norms, _split) if norms and switches.use("gemv") else {}


def _split(build: Builder, norm: Node) -> Node:
    statistics = moments(build, norm.source, normalized_dims(norm))
    return normalize(build, norm.source, *statistics, norm.args["normalized_shape"], norm.args)


def find_prologues(
    graph: Graph, device: str, gemvs: set[Node], users: Mapping[Node, list[Node]], phase: Mapping[Node, int]
) -> set[Node]:
    """The statistics of a whole row, and the ops from there on, where nothing but GEMVs reads the result."""
    depths: dict[Node, int] = {}
    """Of the GEMVs that a node leads to."""

    def depth_for(node: Node, user: Node) -> int | None:
        is_row = user in gemvs and user.operands[-2] is node and user.operands.count(node) == 1
        return _depth(user) if is_row else depths.get(user)

    for node in reversed(graph.nodes) if gemvs else ():
        wanted = {depth_for(node, user) for user in users[node] if node not in graph.outputs}
        if len(wanted) == 1 and (depth := wanted.pop()) and phase[node] == RUN and not refusal(node, device):
            is_statistic = node.op in _STATISTICS and node.type.numel == 1 and node.source.type.numel == depth
            is_plain = kind_of(node) in ("view", "pointwise") and node.type.numel in (1, depth)
            if is_plain or (is_statistic and 1 < depth <= LONGEST_TILE):
                depths[node] = depth
    found: set[Node] = set()
    for node in graph.nodes if depths else ():
        if node in depths and (kind_of(node) == "reduction" or not found.isdisjoint(node.operands)):
            found.add(node)
    for node in depths:  # The casts and squares before them are not worth storing.
        if is_trivial(node) and found.issuperset(users[node]):
            found.add(node)
    return found


def prologue_of(gemv: Node, prologues: Container[Node]) -> tuple[Node, ...]:
    return tuple(node for node in sources_of(gemv.operands[-2], prologues.__contains__) if node in prologues)
