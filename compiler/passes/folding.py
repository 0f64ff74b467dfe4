"""Folds a batch norm into the convolution before it."""

import torch

from compiler.ir.graph import Graph, Node
from compiler.ir.options import Switches
from compiler.lowering.ops.table import CONVOLUTION
from compiler.lowering.ops.windows import DEPTHWISE
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.parts import inverse_std
from compiler.passes.phases import RUN, phases_of

_MANY_ELEMENTS, _REUSE = 1 << 22, 16


def fold_batch_norms(graph: Graph, switches: Switches, frozen: bool) -> dict[Node, Rewrite]:
    phase, users = phases_of(graph), graph.users()
    rewrites: dict[Node, Rewrite] = {}
    for norm in (node for node in graph.nodes if node.op == "nbtune.normalize"):
        convolution, bias = _without_bias(norm.source)
        if convolution.op not in (CONVOLUTION, DEPTHWISE) or convolution.args["transposed"]:
            continue
        per_channel = (norm.shape[1], *[1] * (len(norm.shape) - 2))
        vectors = [*norm.operands[1:], *([bias] if bias else [])]
        is_fixed = all(phase[node] < RUN for node in (*vectors, *convolution.operands[1:]))
        is_private = all(len(users[node]) == 1 for node in (convolution, norm.source))
        is_plain = convolution.dtype == norm.dtype and all(vector.shape == per_channel for vector in vectors)
        # Unless frozen, every call rewrites the filter.
        filters = convolution.args["weight"].type.numel
        pays = frozen or norm.type.numel >= max(_MANY_ELEMENTS, _REUSE * filters)
        if is_fixed and is_private and is_plain and pays and switches.use("fold_batch_norm"):
            rewrites[norm] = _fold
    return rewrites


def _without_bias(node: Node) -> tuple[Node, Node | None]:
    if node.op == "aten.add.Tensor" and node.args["alpha"] == 1 and len(node.operands) == 2:
        return node.source, node.operands[1]
    return node, None


def _fold(build: Builder, norm: Node) -> Node:
    convolution, bias = _without_bias(norm.source)
    precision = torch.promote_types(norm.dtype, torch.float32)
    channels, filters = norm.shape[1], convolution.args["weight"]

    def vector(node: Node) -> Node:
        return build.reshape(build.cast(node, precision), [channels])

    scale = inverse_std(build, vector(norm.args["variance"]), norm.args["eps"])
    scale = build.binary("mul", scale, vector(norm.args["weight"])) if norm.args["weight"] else scale
    shift = build.binary("mul", vector(norm.args["mean"]), -1)
    for addend in filter(None, (bias, convolution.args["bias"])):
        shift = build.binary("add", shift, vector(addend))
    shift = build.binary("mul", shift, scale)
    shift = build.binary("add", shift, vector(norm.args["bias"])) if norm.args["bias"] else shift
    per_filter = build.reshape(scale, [channels, *[1] * (len(filters.shape) - 1)])
    folded = {"weight": build.binary("mul", build.cast(filters, precision), per_filter), "bias": shift}
    args = convolution.args | {name: build.cast(node, norm.dtype) for name, node in folded.items()}
    result = build.make(convolution.op, norm.shape, norm.dtype, **args)
    _without_bias(result)[0].origin = convolution.origin  # Reports and profiles name its line, not the norm's.
    return result
