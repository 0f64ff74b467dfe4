"""Canonicalises GEMMs and convolutions for their anchors."""

import math

from compiler.ir.graph import Node
from compiler.lowering.ops.table import CONVOLUTION
from compiler.lowering.ops.windows import DEPTHWISE, MOST_TAPS
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.contractions import sum_as_gemm

_FEW_ROWS = 64  # Less than one tile.


def _general_addmm(build: Builder, node: Node) -> Node | None:
    """Splits a general `addmm` into `mm` and pointwise ops. A plain bias stays, since cuBLAS fuses that."""
    addend, left, right, beta, alpha = node.args.values()
    if (beta == alpha == 1 and addend.shape == node.shape[1:]) or not node.dtype.is_floating_point:
        return None
    result = build.make("aten.mm.default", node.shape, node.dtype, left, right)
    result = result if alpha == 1 else build.binary("mul", result, alpha)
    return build.binary("add", result, addend, alpha=beta) if beta else result


def _bmm_with_shared_weight(build: Builder, node: Node) -> Node | None:
    """`matmul` broadcasts a weight when its other operand's rows lie apart. One GEMM reads it only once."""
    right = node.args["mat2"]
    if right.op != "aten.expand.default" or not (node.type.numel and node.shape[1] < _FEW_ROWS) or len(node.args) > 2:
        return None
    if right.source.shape not in (right.shape[1:], (1, *right.shape[1:])):
        return None
    return build.reshape(as_one_gemm(build, node, build.reshape(right.source, right.shape[1:])), node.shape)


def as_one_gemm(build: Builder, bmm: Node, weight: Node) -> Node:
    """With the rows of the whole batch, for a `bmm` whose right operand is that matrix, broadcast."""
    rows = build.reshape(bmm.source, (math.prod(bmm.shape[:2]), bmm.source.shape[2]))
    return build.make("aten.mm.default", (rows.shape[0], bmm.shape[2]), bmm.dtype, rows, weight)


def _spell_out_geometry(build: Builder, node: Node) -> Node | None:
    rank = len(node.shape) - 2
    short = {name: node.args[name] * rank for name in ("stride", "padding", "dilation") if len(node.args[name]) < rank}
    return build.make(node.op, node.shape, node.dtype, **node.args | short) if short else None


def _depthwise(build: Builder, node: Node) -> Node | None:
    """A convolution with one channel per group has no GEMM to speak of, so it becomes a window op."""
    _, channels, *window = node.args["weight"].shape
    if channels > 1 or node.args["groups"] == 1 or node.args["transposed"] or math.prod(window) > MOST_TAPS:
        return None
    return build.make(DEPTHWISE, node.shape, node.dtype, **node.args)


def _bias_to_epilogue(build: Builder, node: Node) -> Node | None:
    bias = node.args["bias"]
    if bias is None:
        return None
    plain = build.make(node.op, node.shape, node.dtype, **node.args | {"bias": None})
    return build.binary("add", plain, build.reshape(bias, [*bias.shape, *[1] * (len(node.shape) - 2)]))


def _drop_dead_taps(build: Builder, node: Node) -> Node | None:
    """Trims the outer taps of a filter where they only ever read padding, as on a small image."""
    args, weight, padding = node.args, node.args["weight"], list(node.args["padding"])
    for dim in range(2, len(node.shape)) if not args["transposed"] else ():
        size, stride, dilation = node.source.shape[dim], args["stride"][dim - 2], args["dilation"][dim - 2]
        reach, margin = (node.shape[dim] - 1) * stride, padding[dim - 2]
        live = [tap for tap in range(weight.shape[dim]) if -reach <= tap * dilation - margin < size]
        if not live or len(live) == weight.shape[dim] or (margin := margin - live[0] * dilation) < 0:
            continue
        keeps_size = (size + 2 * margin - dilation * (len(live) - 1) - 1) // stride + 1 == node.shape[dim]
        if keeps_size and build.switches.use("dead_taps"):
            weight, padding[dim - 2] = build.slice(weight, dim, live[0], live[-1] + 1), margin
    if weight is args["weight"]:
        return None
    return build.make(node.op, node.shape, node.dtype, **args | {"weight": weight, "padding": padding})


GEMM_REWRITES: dict[str, list[Rewrite]] = {
    "aten.addmm.default": [_general_addmm],
    "aten.bmm.default": [_bmm_with_shared_weight],
    "aten.sum.dim_IntList": [sum_as_gemm],
    CONVOLUTION: [_spell_out_geometry, _drop_dead_taps, _depthwise, _bias_to_epilogue],
}
