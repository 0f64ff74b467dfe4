"""Regroups GEMMs that share an input: merges projections such as Q, K and V, and pairs up gated ones."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping

from compiler.ir.graph import Graph, Node, map_operands
from compiler.ir.narrow_ops import SCALED_MM
from compiler.ir.options import Switches
from compiler.lowering.ops.table import PROJECTIONS, kind_of, refusal
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.gemv import find_gemvs
from compiler.passes.phases import RUN, phases_of
from compiler.passes.views import RESHAPE

_LONGEST_GATE = 8
Users = Mapping[Node, list[Node]]


def are_gated(first: Node, second: Node, users: Users) -> bool:
    """Whether two tensors are used only to be combined elementwise, as in SwiGLU."""
    return first.shape == second.shape and bool(_sole_uses(first, users) & _sole_uses(second, users))


def _sole_uses(node: Node, users: Users) -> set[Node]:
    chain: set[Node] = set()
    while len(chain) < _LONGEST_GATE and len(users[node]) == 1:
        [node] = users[node]
        if kind_of(node) != "pointwise" and node.op != RESHAPE:
            break
        chain.add(node)
    return chain


def regroup_projections(graph: Graph, device: str, switches: Switches) -> dict[Node, Rewrite]:
    phase, users = phases_of(graph), graph.users()
    siblings: dict[Hashable, list[Node]] = defaultdict(list)
    rewrites: dict[Node, Rewrite] = {}
    gemvs = find_gemvs(graph, device, switches, phase)  # One kernel reads their weights where they are.
    for node in graph.nodes:
        if node.op not in (*PROJECTIONS, SCALED_MM) or refusal(node, device):
            continue
        source, weight = node.operands[-2:]
        if phase[source] < RUN or any(phase[operand] == RUN for operand in (*_vectors(node).values(), weight)):
            continue
        if (halves := _gated_halves(node, users)) and node not in graph.outputs and switches.use("gated_activation"):
            rewrites |= {half: _half_of(node, half.args["start"]) for half in halves}
        elif node.shape[1] % 8 == 0 and node not in gemvs:  # Or those after it would lose their alignment.
            siblings[node.op, *node.operands[len(vectors := _vectors(node)) : -1], *vectors].append(node)
    for nodes in siblings.values():
        pairs = [pair for pair in itertools.pairwise(nodes) if are_gated(*pair, users)]
        gated = {node for pair in pairs if switches.use("gated_activation") for node in pair}
        merged = [node for node in nodes if node not in gated]
        if len(merged) > 1 and switches.use("merge_projections"):
            starts = itertools.accumulate((node.shape[1] for node in merged), initial=0)
            rewrites |= {node: _part_of(merged, start) for node, start in zip(merged, starts, strict=False)}
    return rewrites


def _gated_halves(gemm: Node, users: Users) -> list[Node]:
    """The two halves of a result's last dimension, if one gates the other."""
    whole, parts = gemm, users[gemm]
    if len(parts) == 1 and parts[0].op == RESHAPE and parts[0].shape[-1:] == gemm.shape[-1:]:
        whole, parts = parts[0], users[parts[0]]
    half = gemm.shape[1] // 2
    wanted = [[len(whole.shape) - 1, start, start + half, 1] for start in (0, half)]
    if len(parts) != 2 or any(part.op != "aten.slice.Tensor" for part in parts):
        return []
    is_halved = sorted(list(part.args.values())[1:] for part in parts) == wanted
    return parts if is_halved and are_gated(parts[0], parts[1], users) else []


def _vectors(gemm: Node) -> dict[str, Node]:
    """The operands that have one value for each column, by their names."""
    names = {"aten.addmm.default": ["self"], SCALED_MM: ["bias", "column_scales"]}.get(gemm.op, [])
    return {name: gemm.args[name] for name in names if gemm.args[name]}


def _project(build: Builder, like: Node, vectors: Mapping[str, Node], weight: Node) -> Node:
    args = {**map_operands(like.args, build.rebuilt), **vectors, "mat2": weight}
    return build.make(like.op, (like.shape[0], weight.shape[1]), like.dtype, **args)


def _half_of(gemm: Node, start: int) -> Rewrite:
    """Rewrites one half as its own GEMM. One kernel then computes both halves side by side."""

    def rewrite(build: Builder, half: Node) -> Node:
        stop, weight = start + half.shape[-1], build.rebuilt(gemm.operands[-1])
        vectors = {name: build.slice(build.rebuilt(each), 0, start, stop) for name, each in _vectors(gemm).items()}
        return build.reshape(_project(build, gemm, vectors, build.slice(weight, 1, start, stop)), half.shape)

    return rewrite


def _part_of(merged: list[Node], start: int) -> Rewrite:
    """Rewrites a projection as a slice of the merged GEMM, which the builder makes only once."""

    def rewrite(build: Builder, node: Node) -> Node:
        weights = build.cat([build.permute(build.rebuilt(part.operands[-1]), (1, 0)) for part in merged], 0)
        vectors = {name: build.cat([build.rebuilt(each.args[name]) for each in merged], 0) for name in _vectors(node)}
        whole = _project(build, merged[0], vectors, build.permute(weights, (1, 0)))
        return build.slice(whole, 1, start, start + node.shape[1])

    return rewrite
