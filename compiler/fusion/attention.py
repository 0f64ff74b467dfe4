"""Finds attention that is written by hand: a GEMM, any pointwise ops, a softmax and a second GEMM."""

from collections.abc import Mapping
from dataclasses import dataclass

from compiler.ir.graph import Node
from compiler.lowering.epilogue_index import propagate, symbolic_position
from compiler.lowering.ops.table import LARGEST_HEAD, kind_of, refusal

_GEMMS = ("aten.bmm.default", "aten.mm.default")


@dataclass(frozen=True)
class Attention:
    scores: Node
    softmax: Node
    result: Node
    inner: tuple[Node, ...]
    """The nodes from the scores to the weights. None of them is used elsewhere."""


def match_attention(scores: Node, users: Mapping[Node, list[Node]], device: str) -> Attention | None:
    if scores.op not in _GEMMS or scores.source.shape[-1] > LARGEST_HEAD or refusal(scores, device):
        return None
    start = symbolic_position(scores.shape)
    positions, node, softmax = {scores: start}, scores, None
    while len(users[node]) == 1 and not refusal(user := users[node][0], device):
        if softmax and user.op == scores.op:
            weighs_values = user.source is node and user.operands[1] is not node and positions[node] == start
            fits = node.shape == scores.shape and user.shape[-1] <= LARGEST_HEAD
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
