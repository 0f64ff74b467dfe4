"""The libraries' backward ops that a generated kernel can stand in for. They fuse with nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from compiler.ir.graph import Node
from compiler.lowering.value import HALVES

CONVOLUTION_BACKWARD = "aten.convolution_backward.default"
ATTENTION_BACKWARDS = tuple(
    f"aten._scaled_dot_product_{name}_backward.default"
    for name in ("flash_attention", "cudnn_attention", "efficient_attention", "flash_attention_for_cpu")
)
GRADIENT_KINDS = ("attention_backward", "filter_gradient")
_LARGEST_HEAD = 128


@dataclass(frozen=True)
class AttentionBackward:
    """The arguments that all backends share, as nodes or as tensors. Each has a batch, heads and rows."""

    gradient: Any
    query: Any
    key: Any
    value: Any
    result: Any
    logsumexp: Any
    mask: Any
    """It is additive."""
    is_causal: bool
    scale: float

    @staticmethod
    def of(args: Mapping[str, Any]) -> AttentionBackward:
        scale = args["query"].shape[-1] ** -0.5 if args.get("scale") is None else args["scale"]
        tensors = (args[name] for name in ("query", "key", "value", "out", "logsumexp"))
        gradient, mask = args.get("grad_out", args.get("grad_out_")), args.get("attn_bias", args.get("attn_mask"))
        return AttentionBackward(gradient, *tensors, mask, bool(args.get("is_causal")), scale)  # type: ignore[call-arg]


def is_depthwise(backward: Node) -> bool:
    """For a convolution's backward op: whether each channel has one filter of its own."""
    args = backward.args
    return not args["transposed"] and 1 < args["groups"] == args["input"].shape[1] == args["weight"].shape[0]


def gradient_kind(node: Node, device: str) -> str | None:
    if node.op in ATTENTION_BACKWARDS and _is_plain_attention(node):
        kind = "attention_backward"
    elif node.op == CONVOLUTION_BACKWARD and list(node.args["output_mask"]) == [False, True, False]:
        is_last = all(each.type.strides[1] == 1 for each in node.operands[:2])
        if not (is_depthwise(node) and is_last and node.source.dtype in (*HALVES, torch.float32)):
            return None
        kind = "filter_gradient"
    else:
        return None
    return kind if all(each.type.device == device and each.type.numel for each in node.operands[:3]) else None


def _is_plain_attention(node: Node) -> bool:
    """Dropout's masks are the library's secret, and its backends align unequal causal lengths differently."""
    args, call = node.args, AttentionBackward.of(node.args)
    if args["dropout_p"] or (args.get("grad_input_mask") or [False])[-1] or len(call.query.shape) != 4:
        return False
    if call.query.shape[0] != call.key.shape[0] or call.key.shape[:3] != call.value.shape[:3]:
        return False
    is_square = call.query.shape[2] == call.key.shape[2]
    is_additive = call.mask is None or (call.mask.dtype.is_floating_point and call.mask.type.numel > 0)
    is_small = max(call.query.shape[3], call.value.shape[3]) <= _LARGEST_HEAD
    return call.query.dtype in HALVES and is_small and is_additive and (is_square or not call.is_causal)
