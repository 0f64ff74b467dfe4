"""Finds attention that is written by hand: a GEMM, any pointwise ops, a softmax and a second GEMM.

Also decides which parts of a bias or mask the kernel computes itself.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from compiler.fusion.strides import view_base
from compiler.ir.graph import Node
from compiler.lowering.epilogue_index import propagate, symbolic_position
from compiler.lowering.ops.table import ATTENTION, LOWERINGS, kind_of, refusal

_GEMMS = ("aten.bmm.default", "aten.mm.default")
_LARGEST_HEAD = 256  # For wider heads the scores are small beside the products, which GEMMs do better.
_CACHED_BYTES = 16 << 20  # A stored bias of this size stays in L2, where it is cheap to read.
_MOST_WORK = 8  # For each score, in additions.
_MOST_BYTES = 4  # Read for each score.


@dataclass(frozen=True)
class Attention:
    scores: Node
    softmax: Node
    result: Node
    inner: tuple[Node, ...]
    """The nodes from the scores to the weights. None of them is used elsewhere."""


def match_attention(scores: Node, users: Mapping[Node, list[Node]], device: str) -> Attention | None:
    if scores.op not in _GEMMS or scores.source.shape[-1] > _LARGEST_HEAD or refusal(scores, device):
        return None
    start = symbolic_position(scores.shape)
    positions, node, softmax = {scores: start}, scores, None
    while len(users[node]) == 1 and not refusal(user := users[node][0], device):
        if softmax and user.op == scores.op:
            weighs_values = user.source is node and user.operands[1] is not node and positions[node] == start
            fits = node.shape == scores.shape and user.shape[-1] <= _LARGEST_HEAD
            return Attention(scores, softmax, user, tuple(positions)) if weighs_values and fits else None
        if user.op == "aten._softmax.default" and not softmax:
            if not user.shape or positions[node][user.args["dim"]] != start[-1] or scores.shape[-1] == 1:
                return None
            softmax, position = user, positions[node]
        else:
            only_moves = kind_of(user) == "view" or (user.op == "nbtune.cast" and user.dtype.is_floating_point)
            followed = propagate(user, positions) if only_moves or not softmax else None
            if followed is None:
                return None
            position = followed
        positions[user], node = position, user
    return None


def unstored_score_terms(nodes: Iterable[Node], matches: Iterable[Attention], device: str) -> set[Node]:
    """The ops that build a large bias or mask from smaller tensors, where redoing them is cheaper than reading it."""
    terms = [node.args["mask"] for node in nodes if node.op == ATTENTION and node.args["mask"]]
    for match in matches:
        terms += [operand for node in match.inner[1:] for operand in node.operands if operand not in match.inner]
    return {node for term in set(terms) for node in _cheaper_unstored(view_base(term), device)}


def _cheaper_unstored(term: Node, device: str) -> set[Node]:
    """Best is to compute all but vectors, as ALiBi allows. Next best is to compute what has the term's full size."""
    if term.type.numel * term.dtype.itemsize <= _CACHED_BYTES:
        return set()
    return _cheap_ops(term, max(term.shape[-2:]) + 1, device) or _cheap_ops(term, term.type.numel, device)


def _cheap_ops(term: Node, smallest: int, device: str) -> set[Node]:
    """The term's pointwise ops with at least so many elements, or none if they would cost too much for each score."""
    ops: set[Node] = set()
    parts: set[Node] = set()
    pending = [term]
    while pending:
        node = pending.pop()
        if node.type.numel < smallest or kind_of(node) != "pointwise" or refusal(node, device):
            parts.add(node)
        elif node not in ops:
            ops.add(node)
            pending += map(view_base, node.operands)
    # A part that is only a row or a column of the scores costs next to nothing.
    matrices = [part for part in parts if part.type.numel > max(term.shape[-2:]) and min(part.shape[-2:]) > 1]
    is_cheap = sum(LOWERINGS[node.op].cost for node in ops) <= _MOST_WORK
    reads_little = sum(part.dtype.itemsize for part in matrices) <= max(_MOST_BYTES, 2 * term.dtype.itemsize)
    return ops if is_cheap and reads_little and all(part.type.numel < term.type.numel for part in parts) else set()


def normed_keys(nodes: Iterable[Node]) -> set[Node]:
    """Keys whose norms attention needs. If they are computed, the reduction can do that and store them."""
    return {node.args["key"] for node in nodes if node.op == ATTENTION and "key_norms" in node.args}
