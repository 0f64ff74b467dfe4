"""A transposed convolution as GEMMs.

The output pixels whose coordinates leave the same remainders by the strides are a *phase*. Each phase is an ordinary
convolution of the input with every stride-th tap of the filter, so no zeros are put between the input's pixels.
"""

import math

from compiler.ir.geometry import geometry
from compiler.ir.graph import Node
from compiler.ir.layout import ceil_div


def strides_of(node: Node) -> list[int]:
    return geometry(node, "stride", len(node.shape) - 2)


def transposed_refusal(node: Node) -> str | None:
    dilations = geometry(node, "dilation", len(node.shape) - 2)
    for size, stride, dilation in zip(node.shape[2:], strides_of(node), dilations, strict=True):
        if stride > 1 and dilation > 1:
            return "transposed convolutions with both a stride and a dilation are left to the library"
        if size < stride:
            return "transposed convolutions whose result is smaller than their stride are left to the library"
    return None


def is_tiling(node: Node) -> bool:
    """Whether each input pixel makes a block of the output on its own. All phases are then the columns of one GEMM."""
    strides = strides_of(node)
    fills = [size * stride for size, stride in zip(node.source.shape[2:], strides, strict=True)] == list(node.shape[2:])
    return fills and list(node.args["weight"].shape[2:]) == strides and not any(node.args["padding"])


def per_phase(node: Node, sizes: tuple[int, ...]) -> list[int]:
    """The most that one phase has of the output's pixels, or of the filter's taps, along each side."""
    return [ceil_div(size, stride) for size, stride in zip(sizes[2:], strides_of(node), strict=True)]


def transposed_sizes(node: Node) -> dict[str, int]:
    groups, filters, phases = node.args["groups"], node.args["weight"].shape, math.prod(strides_of(node))
    batch, n = (groups, phases * filters[1]) if is_tiling(node) else (groups * phases, filters[1])
    m = node.shape[0] * math.prod(per_phase(node, node.shape))
    return {"batch": batch, "m": m, "n": n, "k": filters[0] // groups * math.prod(per_phase(node, filters))}
