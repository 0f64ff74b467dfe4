"""Rewrites attention's heads: shares grouped keys that the model repeated, and pads heads to an aligned size.

The padding is zeros in the projections' weights, which makes it free.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from compiler.ir.attention_op import SHORT_SEQUENCE
from compiler.ir.graph import Graph, Node
from compiler.ir.layout import resized, round_up
from compiler.ir.options import Switches
from compiler.lowering.ops.table import ATTENTION, LARGEST_HEAD, PROJECTIONS, kind_of
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.phases import RUN, phases_of
from compiler.passes.views import PERMUTE, RESHAPE

_BMM = "aten.bmm.default"
_GRAIN = 8  # Elements of 16 bits in one aligned load.

Widen = Callable[[Builder], Node]
"""Rebuilds a tensor with each head padded with zeros."""


def unrepeated(heads: Node) -> Node | None:
    """The source of `repeat_kv` or `repeat_interleave`, which has a dimension of size 1 after its heads."""
    if heads.op != RESHAPE or heads.source.op != "aten.expand.default" or len(heads.shape) < 3:
        return None
    wide, source = heads.source.shape, heads.source.source
    merges_repeats = wide[:-4] + wide[-2:] == heads.shape[:-3] + heads.shape[-2:] and len(wide) == len(heads.shape) + 1
    return source if merges_repeats and source.shape == (*wide[:-3], 1, *wide[-2:]) else None


def _share_grouped_keys(build: Builder, node: Node) -> Node | None:
    """Our kernels read through the repeat anyway, but on a long sequence the library may win, and it would copy."""
    key, value = unrepeated(node.args["key"]), unrepeated(node.args["value"])
    if not key or not value or key.shape[:-1] != value.shape[:-1] or key.shape[-2] <= SHORT_SEQUENCE:
        return None
    if len(node.source.shape) != len(key.shape) - 1 or node.source.shape[-3] != node.shape[-3]:
        return None
    key, value = (build.reshape(each, (*each.shape[:-3], *each.shape[-2:])) for each in (key, value))
    return build.add(replace(node, args=node.args | {"key": key, "value": value}))


HEAD_REWRITES: dict[str, list[Rewrite]] = {ATTENTION: [_share_grouped_keys]}


def align_heads(graph: Graph, switches: Switches) -> dict[Node, Rewrite]:
    phase = phases_of(graph)
    finder, rewrites = _Finder(phase), {}
    for node in graph.nodes:
        if node.op in PROJECTIONS and phase[node.operands[-1]] < RUN and (rewrite := finder.output_projection(node)):
            rewrites[node] = rewrite
    if not rewrites or not switches.use("aligned_heads"):
        return {}
    for node in (node for node in graph.nodes if node.op == _BMM):  # The scores of attention written by hand.
        query, key = finder.widen(node.source, 2), finder.widen(node.operands[1], 1)
        if query and key:
            rewrites[node] = _bmm_of(query, key)
    return rewrites


def _bmm_of(left: Widen, right: Widen) -> Rewrite:
    return lambda build, node: build.make(_BMM, node.shape, node.dtype, left(build), right(build))


def _aligned(size: int) -> int:
    return round_up(size, _GRAIN)


class _Finder:
    """Follows a head's dimension back through views to the projection that made it."""

    def __init__(self, phase: dict[Node, int]) -> None:
        self._phase = phase

    def output_projection(self, node: Node) -> Rewrite | None:
        """Rewrites the GEMM after an attention to read padded heads, and pads its weight to match."""
        *bias, joined, weight = node.operands
        heads = joined.source if joined.op == RESHAPE else None
        size = heads.shape[-1] if heads and heads.shape else 0
        if not heads or not size or joined.shape[1] % size or not any(map(_is_attention, _sources(heads))):
            return None
        if (widen := self.widen(heads, len(heads.shape) - 1)) is None:
            return None

        def rewrite(build: Builder, copy: Node) -> Node:
            wide = _pad_weight(build, weight, 1, size)
            source = build.reshape(widen(build), (joined.shape[0], wide.shape[0]))
            return build.make(node.op, node.shape, node.dtype, *map(build.rebuilt, bias), source, wide)

        return rewrite

    def widen(self, node: Node, dim: int) -> Widen | None:
        size = node.shape[dim]
        if size % _GRAIN == 0 or not _GRAIN < size <= LARGEST_HEAD or not node.operands:
            return None
        shape, source = resized(node.shape, dim, _aligned(size)), node.source
        if node.op == RESHAPE and source.op in PROJECTIONS and dim == len(node.shape) - 1:
            return self._projection(source, size, shape)
        args, inner = dict(node.args), self._operand_dims(node, dim)
        operands = {name: self.widen(args[name], at) for name, at in inner.items()}
        if not operands or not all(operands.values()):
            return None
        args |= {name: shape for name in ("shape", "size") if name in args}
        if node.op == ATTENTION and args["scale"] is None:
            args["scale"] = source.shape[-1] ** -0.5

        def widen(build: Builder) -> Node:
            rest = {name: build.rebuilt(arg) if isinstance(arg, Node) else arg for name, arg in args.items()}
            wide = {name: operand(build) for name, operand in operands.items() if operand}
            return build.make(node.op, shape, node.dtype, **rest | wide)

        return widen

    @staticmethod
    def _operand_dims(node: Node, dim: int) -> dict[str, int]:
        """Which operands carry this dimension and where, if the op keeps it whole and keeps zeros zero."""
        is_last, source = dim == len(node.shape) - 1, node.source
        if node.op == PERMUTE:
            return {"self": node.args["dims"][dim]}
        if node.op == RESHAPE:
            after = math.prod(node.shape[dim + 1 :])
            dims = range(len(source.shape))
            same = [
                at for at in dims if source.shape[at] == node.shape[dim] and math.prod(source.shape[at + 1 :]) == after
            ]
            return {"self": same[0]} if same else {}
        if node.op == "aten.slice.Tensor":
            return {} if node.args["dim"] == dim else {"self": dim}
        if node.op in ("aten.mul.Tensor", "aten.div.Tensor") and isinstance(factor := node.args["other"], int | float):
            return {"self": dim} if factor and math.isfinite(factor) else {}
        if node.op == _BMM and is_last:
            return {"mat2": dim}
        return dict.fromkeys(("query", "key", "value"), dim) if node.op == ATTENTION and is_last else {}

    def _projection(self, node: Node, size: int, shape: list[int]) -> Widen | None:
        *bias, source, weight = node.operands
        if node.shape[1] % size or any(self._phase[operand] == RUN for operand in (*bias, weight)):
            return None

        def widen(build: Builder) -> Node:
            wide = _pad_weight(build, weight, 0, size)
            wide_bias = [_pad_groups(build, build.rebuilt(vector), 0, size) for vector in bias]
            operands = *wide_bias, build.rebuilt(source), wide
            return build.reshape(build.make(node.op, (node.shape[0], wide.shape[1]), node.dtype, *operands), shape)

        return widen


def _is_attention(node: Node) -> bool:
    return node.op == ATTENTION or (node.op == _BMM and "softmax" in list(_sources(node.source))[-1].op)


def _sources(node: Node) -> Iterator[Node]:
    yield node
    while kind_of(node) == "view" or node.op == "nbtune.cast":
        yield (node := node.source)


def _pad_weight(build: Builder, weight: Node, dim: int, size: int) -> Node:
    """Pads each head of a weight. `dim` counts as in `nn.Linear`, whose weight the GEMM reads transposed."""
    return build.permute(_pad_groups(build, build.permute(build.rebuilt(weight), (1, 0)), dim, size), (1, 0))


def _pad_groups(build: Builder, node: Node, dim: int, size: int) -> Node:
    """Zeros after each `size` elements along one dimension."""
    before, groups, after = node.shape[:dim], node.shape[dim] // size, node.shape[dim + 1 :]
    grouped = build.reshape(node, (*before, groups, size, *after))
    padding = [0, 0] * len(after) + [0, _aligned(size) - size]
    shape = resized(grouped.shape, dim + 1, _aligned(size))
    padded = build.make("aten.constant_pad_nd.default", shape, node.dtype, grouped, padding)
    return build.reshape(padded, (*before, groups * _aligned(size), *after))
