"""Keeps the ATen backward ops of convolution and pooling channels-last, like the forward pass."""

from dataclasses import replace

from compiler.ir.graph import Node, TensorType
from compiler.ir.layout import channels_last
from compiler.passes.builder import Builder, Rewrite

_POOL, _POOL_BACKWARD = "aten.max_pool2d_with_indices.default", "aten.max_pool2d_with_indices_backward.default"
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


TRAINING_LAYOUT_REWRITES: dict[str, list[Rewrite]] = {
    "getitem": [_in_channels_last],
    _POOL_BACKWARD: [_in_channels_last],
}
