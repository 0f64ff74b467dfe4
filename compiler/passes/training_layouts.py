"""Keeps the backward ops of convolution and pooling channels-last, like the forward pass."""

import math
from dataclasses import replace

from compiler.ir.geometry import geometry
from compiler.ir.graph import Node, TensorType
from compiler.ir.layout import ceil_div, channels_last, is_dense, memory_order
from compiler.lowering.ops.windows import POOL_BACKWARD
from compiler.passes.builder import Builder, Rewrite

_POOL, _POOL_BACKWARD = "aten.max_pool2d_with_indices.default", "aten.max_pool2d_with_indices_backward.default"
_MOST_WINDOWS = 9  # That may cover one pixel.
_FOLLOW_LAYOUT = ("aten.convolution_backward.default", _POOL, _POOL_BACKWARD)


def _last(tensor: TensorType) -> TensorType:
    return replace(tensor, strides=channels_last(tensor.shape)) if len(tensor.shape) > 3 else tensor


def _pinned(build: Builder, node: Node) -> Node:
    tensor = _last(node.type)
    return build.add(Node("nbtune.restride", {"source": node, "strides": list(tensor.strides)}, tensor, node.origin))


def _in_channels_last(build: Builder, part: Node) -> Node | None:
    """`part` is the op itself, or one of its results."""
    whole = part.source if part.op == "getitem" else part
    if whole.op not in _FOLLOW_LAYOUT or not part.is_tensor or whole.source.op == "nbtune.restride":
        return None
    is_pooled_value = whole.op == _POOL and part.args["index"] == 0  # We have a kernel for that.
    if is_pooled_value or len(whole.source.shape) < 4 or whole.args.get("transposed"):
        return None
    if not build.switches.use("channels_last"):
        return None
    pinned = whole.with_operands(lambda operand: _pinned(build, operand))
    if part is whole:
        return build.add(replace(pinned, result=_last(whole.type)))
    assert isinstance(whole.result, tuple)
    source = build.add(replace(pinned, result=tuple(tensor and _last(tensor) for tensor in whole.result)))
    return build.add(replace(part, args=part.args | {"source": source}, result=_last(part.type)))


def _as_gather(build: Builder, node: Node) -> Node | None:
    args = node.args
    window, strides, margins, gaps = (
        geometry(node, name, 2) for name in ("kernel_size", "stride", "padding", "dilation")
    )
    taps = [ceil_div((size - 1) * gap + 1, stride) for size, gap, stride in zip(window, gaps, strides, strict=True)]
    if (
        len(node.shape) != 4
        or math.prod(taps) > _MOST_WINDOWS
        or not node.type.numel
        or node.type.device != build.device
    ):
        return None
    sides = {"size": list(node.shape[2:]), "stride": strides, "padding": margins, "taps": taps}
    return build.make(POOL_BACKWARD, node.shape, node.dtype, gradient=node.source, indices=args["indices"], **sides)


def _scatter_over_all(build: Builder, node: Node) -> Node | None:
    """A global pool restrides its result, and that view's gradient fills a flat tensor."""
    values = node.args["src"]
    view = replace(values.type, strides=tuple(node.args["stride"]))
    if node.shape != (view.numel,) or not is_dense(view) or node.args["storage_offset"] or values.dtype != node.dtype:
        return None
    return build.reshape(build.permute(values, memory_order(view.strides)), node.shape)


TRAINING_LAYOUT_REWRITES: dict[str, list[Rewrite]] = {
    "getitem": [_in_channels_last],
    "aten.as_strided_scatter.default": [_scatter_over_all],
    _POOL_BACKWARD: [_as_gather, _in_channels_last],
}
