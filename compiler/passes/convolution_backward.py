"""Takes a convolution's backward op apart. Each gradient can then have a kernel, and need not wait for the others."""

import math
from dataclasses import replace

from compiler.ir.geometry import per_axis
from compiler.ir.graph import Node
from compiler.lowering.ops.gradients import CONVOLUTION_BACKWARD, is_depthwise
from compiler.lowering.ops.table import CONVOLUTION
from compiler.lowering.ops.windows import MOST_TAPS
from compiler.lowering.value import HALVES
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.parts import batch_dims


def _one_gradient(build: Builder, part: Node) -> Node | None:
    whole, index = part.source, part.args["index"]
    if whole.op != CONVOLUTION_BACKWARD or not part.is_tensor or not all(each.type.numel for each in whole.operands):
        return None
    is_alone = sum(whole.args["output_mask"]) == 1
    if (is_alone and index == 1) or not build.switches.use("convolution_backward"):
        return None
    if index == 2:
        total = build.reduce("aten.sum.dim_IntList", whole.source, batch_dims(whole.source))
        return build.reshape(total, part.shape)
    if index == 0 and (gradient := _as_forward_op(build, whole, part)):
        return gradient
    if is_alone:
        return None
    assert isinstance(whole.result, tuple)
    mask = [place == index for place in range(3)]
    results = tuple(each if is_wanted else None for each, is_wanted in zip(whole.result, mask, strict=True))
    alone = build.add(replace(whole, args=whole.args | {"output_mask": mask}, result=results))
    return build.add(replace(part, args=part.args | {"source": alone}))


def _as_forward_op(build: Builder, whole: Node, part: Node) -> Node | None:
    """Without a stride, the images' gradient is a convolution with the flipped filters."""
    args, weight = whole.args, whole.args["weight"]
    window, rank = weight.shape[2:], len(weight.shape) - 2
    dilations, paddings = (per_axis(args[name], rank) for name in ("dilation", "padding"))
    margins = [gap * (size - 1) - own for gap, size, own in zip(dilations, window, paddings, strict=True)]
    if args["transposed"] or set(args["stride"]) != {1} or min(margins) < 0 or math.prod(window) > MOST_TAPS:
        return None
    if args["groups"] == 1:
        if set(window) == {1} and part.dtype in HALVES:  # In float32, TF32 has another flag for a GEMM.
            return _as_gemm(build, whole.source, weight, part)
        weight = build.permute(weight, [1, 0, *range(2, 2 + rank)])
    elif not is_depthwise(whole):
        return None
    flipped = build.make("aten.flip.default", weight.shape, weight.dtype, weight, list(range(2, 2 + rank)))
    geometry = [1] * rank, margins, dilations, False, [0] * rank, args["groups"]
    return build.make(CONVOLUTION, part.shape, part.dtype, whole.source, flipped, None, *geometry)


def _as_gemm(build: Builder, gradient: Node, weight: Node, part: Node) -> Node:
    """A GEMM reads filters of one tap as the forward pass left them."""
    sides = range(2, len(part.shape))
    pixels = build.permute(gradient, [0, *sides, 1])
    rows = build.reshape(pixels, (math.prod(pixels.shape[:-1]), weight.shape[0]))
    shape = rows.shape[0], weight.shape[1]
    product = build.make("aten.mm.default", shape, part.dtype, rows, build.reshape(weight, weight.shape[:2]))
    return build.permute(
        build.reshape(product, (*pixels.shape[:-1], shape[1])), [0, len(sides) + 1, *range(1, len(sides) + 1)]
    )


CONVOLUTION_BACKWARD_REWRITES: dict[str, list[Rewrite]] = {"getitem": [_one_gradient]}
