"""The single ops that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in eval mode, spelled out."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from compiler.support.torch_private import fused_encoder_layer, fused_multi_head_attention

_KEY_PADDING = 1


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query is key is value:
        projected = list(functional.linear(query, qkv_weight, qkv_bias).chunk(3, -1))
    else:
        projected = list(map(functional.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3)))
    query, key, value = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in projected)
    # The fused op hides every position whose mask is not zero, whatever its dtype.
    keep = None if mask is None else (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    weights = None
    if need_weights:
        scores = query @ key.mT / math.sqrt(width // heads)
        weights = (scores if keep is None else scores.where(keep, -math.inf)).softmax(-1)
        mixed, weights = weights @ value, weights.mean(1) if average_attn_weights else weights
    else:
        mixed = functional.scaled_dot_product_attention(query, key, value, keep)
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, widening, narrowing = rest[7:9], rest[9:11], rest[11:13], rest[13:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        operands: tuple[Any, ...] = (x, x, x, width, heads, *projections, mask, False, False, mask_type)
        return _multi_head_attention(*operands)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *widening)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *narrowing)

    for branch, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + branch(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + branch(x), (width,), weight, bias, eps)
    return x


SPELLED_OUT: dict[Any, Callable[..., Any]] = {
    fused_multi_head_attention: _multi_head_attention,
    fused_encoder_layer: _encoder_layer,
}
