"""Finds attention that is written by hand: a GEMM, any pointwise ops, a softmax and a second GEMM."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from compiler.ir.attention_op import hiding_depth
from compiler.ir.graph import Graph, Node
from compiler.lowering.epilogue_index import propagate, propagate_all, symbolic_position
from compiler.lowering.ops.table import kind_of, refusal

_GEMMS = ("aten.bmm.default", "aten.mm.default")
_LARGEST_HEAD = 256  # For wider heads the scores are small beside the products, which GEMMs do better.
ADD, WHERE = "aten.add.Tensor", "aten.where.self"
_FILLS = ("aten.masked_fill.Scalar", "aten.masked_fill.Tensor")


@dataclass(frozen=True)
class Attention:
    scores: Node
    softmax: Node
    result: Node
    inner: tuple[Node, ...]
    """The nodes from the scores to the weights. None of them is used elsewhere."""

    @property
    def terms(self) -> list[Node]:
        """What the ops between the two GEMMs read from outside."""
        return [operand for node in self.inner[1:] for operand in node.operands if operand not in self.inner]


class Step(NamedTuple):
    """An op on the scores, and the operand that brings them."""

    node: Node
    scores: Node

    @property
    def masks(self) -> bool:
        return self.node.op in (ADD, WHERE, *_FILLS)


@dataclass(frozen=True)
class Masking:
    """Steps that only scale and mask the scores. So a result lies within its scaled score of what zero would give."""

    steps: tuple[Step, ...]
    depth: float
    """As `hiding_depth`, for the narrowest type on the way."""

    @property
    def masks(self) -> list[Step]:
        """All have one shape, which ends in the queries and the keys."""
        return [step for step in self.steps if step.masks]


def find_attention(graph: Graph, device: str) -> list[Attention]:
    users = graph.users()
    return [match for node in graph.nodes if (match := _match(node, users, device))]


def _match(scores: Node, users: Mapping[Node, list[Node]], device: str) -> Attention | None:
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


def masking_of(match: Attention) -> Masking | None:
    """None if nothing masks the scores, or if an op does something else to them."""
    chain = match.inner[: match.inner.index(match.softmax)]
    steps: list[Step] = []
    for step in map(Step, chain[1:], chain):
        if kind_of(step.node) == "view" or (step.node.op == "nbtune.cast" and step.node.dtype.is_floating_point):
            continue
        if step.node.op == "aten.tanh.default" and not any(each.masks for each in steps):
            continue  # It brings no score further from zero.
        if not _scales_or_masks(step):
            return None
        steps.append(step)
    masking = Masking(tuple(steps), min(hiding_depth(node.dtype) for node in chain))
    start = symbolic_position(match.scores.shape)
    positions = propagate_all(chain, {match.scores: start}, None)
    places = {(step.node.shape, positions[step.node]) for step in masking.masks}
    is_aligned = all(shape[-2:] == match.scores.shape[-2:] and at[-2:] == start[-2:] for shape, at in places)
    return masking if len(places) == 1 and is_aligned else None


def _scales_or_masks(step: Step) -> bool:
    node, scores = step
    if node.operands.count(scores) > 1 or any(operand.dtype == torch.float64 for operand in node.operands):
        return False
    if node.op in ("aten.mul.Tensor", "aten.div.Tensor"):
        is_uniform = all(operand is scores or operand.type.numel == 1 for operand in node.operands)
        return is_uniform and (node.source is scores or node.op == "aten.mul.Tensor")
    if node.op == ADD:
        return node.args["alpha"] == 1 and len(node.operands) == 2
    return node.op == WHERE or (node.op in _FILLS and node.source is scores)
