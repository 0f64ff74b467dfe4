"""The reference's large ops, piece by piece: at once and in a wide dtype, they would take gigabytes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from compiler.lowering.ops.gradients import AttentionBackward
from compiler.support.torch_private import convolve_without_tf32

Widen = Callable[[Any], Any]

aten = torch.ops.aten
_SCORES = 1 << 24  # The most attention scores that are held at once.
_ELEMENTS = 1 << 25  # The most of a weight that is widened at once.
_UNROLLED = 1 << 26
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_GEMMS = {  # The weight's position, the dimension of its columns, and the bias's position.
    aten.mm.default: (1, -1, None),
    aten.bmm.default: (1, -1, None),
    aten.matmul.default: (1, -1, None),
    aten.addmm.default: (2, -1, 0),
    aten.linear.default: (1, 0, 2),
}


def has_large_weight(op: Any, args: Sequence[Any]) -> bool:
    if op not in _GEMMS or not (weight := args[_GEMMS[op][0]]).is_floating_point():
        return False
    return weight.layout == torch.strided and weight.dim() > 1 and math.prod(weight.shape[-2:]) > _ELEMENTS


def multiply_in_pieces(op: Any, args: Sequence[Any], kwargs: dict[str, Any], widen: Widen) -> Tensor:
    """For an op that `has_large_weight`."""
    position, dim, bias_position = _GEMMS[op]
    weight, result = args[position], None
    wide = [each if place == position else widen(each) for place, each in enumerate(args)]
    columns = weight.size(dim)
    step = max(1, _ELEMENTS * columns // math.prod(weight.shape[-2:]))
    for start in range(0, columns, step):
        size, operands = min(step, columns - start), list(wide)
        operands[position] = widen(weight.narrow(dim, start, size))
        if bias_position is not None and bias_position < len(args) and (bias := wide[bias_position]) is not None:
            operands[bias_position] = bias.expand(*bias.shape[:-1], columns).narrow(-1, start, size)
        piece = op(*operands, **kwargs)
        result = piece.new_empty((*piece.shape[:-1], columns)) if result is None else result
        result.narrow(-1, start, size).copy_(piece)
    assert result is not None
    return result


def convolve_in_pieces(images: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """cuDNN may copy its input for each tap of the filter, and in channels-last may want gigabytes more."""
    is_last = any(each.stride(1) < each.stride(-1) for each in (images, weight))
    layout = _CHANNELS_LAST.get(images.dim() * is_last, torch.contiguous_format)
    unrolled = images.numel() * math.prod(weight.shape[2:])
    pieces = images.chunk(max(min(len(images), math.ceil(unrolled / _UNROLLED)), 1))
    results = [convolve_without_tf32(_dense(piece), _dense(weight), *rest) for piece in pieces]
    return (torch.cat(results) if len(results) > 1 else results[0]).contiguous(memory_format=layout)


def _dense(tensor: Tensor) -> Tensor:
    """Unlike `contiguous()`, it leaves a 1 by 1 filter no strides that look channels-last."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def attend_in_pieces(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Wide dtypes have few fused kernels, and the plain way holds every score at once."""
    if query.dim() > 2:
        key, value = (_with_heads(tensor, query.size(-3)) for tensor in (key, value))
    operands = (query, key, value, attn_mask)
    batch_axes = [axis for axis in range(-query.dim(), -2) if query.size(axis) > 1]
    is_small = math.prod(query.shape[:-1]) * key.size(-2) <= _SCORES
    if is_small or dropout_p or not (batch_axes or query.size(-2) > 1):
        return functional.scaled_dot_product_attention(*operands, dropout_p, is_causal, scale=scale)
    if batch_axes:
        axis = batch_axes[0]
        halves = [_halves(tensor, axis) for tensor in operands]
    else:
        axis = -2
        if is_causal:
            attn_mask = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=query.device).tril()
            is_causal = False
        halves = [_halves(query, axis), (key, key), (value, value), _halves(attn_mask, axis)]
    pieces = [
        attend_in_pieces(q, k, v, mask, 0.0, is_causal, scale=scale) for q, k, v, mask in zip(*halves, strict=True)
    ]
    if query.dim() == 4 and query.stride(1) < query.stride(2):  # Code may rely on the fused kernels' layout.
        return torch.cat([piece.transpose(1, 2) for piece in pieces], {-3: -2, -2: -3}.get(axis, axis)).transpose(1, 2)
    return torch.cat(pieces, axis)


def attention_gradients(call: AttentionBackward, widen: Widen) -> list[Tensor]:
    """Those of the queries, keys and values. The libraries have no backward op in a wide dtype."""
    batch, heads, m = call.query.shape[:3]
    n, group = call.key.size(2), heads // call.key.size(1)
    found = [torch.zeros_like(widen(each)) for each in (call.query, call.key, call.value)]
    step = max(1, _SCORES // (heads * n))
    for item, start in itertools.product(range(batch), range(0, m, step)):
        rows = item, slice(None), slice(start, min(start + step, m))
        query, gradient, result = (widen(each[rows]) for each in (call.query, call.gradient, call.result))
        key, value = (widen(each[item]).repeat_interleave(group, 0) for each in (call.key, call.value))
        scores = query @ key.mT * call.scale + (0 if call.mask is None else call.mask.expand(batch, heads, m, n)[rows])
        shift = call.logsumexp.flatten(2)[rows].unsqueeze(-1)
        weights = (scores - shift.masked_fill(shift == -math.inf, 0)).exp()
        weights = weights.tril(start) if call.is_causal else weights
        slopes = weights * (gradient @ value.mT - (gradient * result).sum(-1, keepdim=True)) * call.scale
        found[0][rows] = slopes @ key
        found[1][item] += (slopes.mT @ query).unflatten(0, (-1, group)).sum(1)
        found[2][item] += (weights.mT @ gradient).unflatten(0, (-1, group)).sum(1)
    return found


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    is_grouped = tensor.dim() > 2 and 1 < tensor.size(-3) < heads
    return tensor.repeat_interleave(heads // tensor.size(-3), -3) if is_grouped else tensor


def _halves(tensor: Any, axis: int) -> tuple[Any, ...]:
    is_broadcast = tensor is None or tensor.dim() < -axis or tensor.size(axis) == 1
    return (tensor, tensor) if is_broadcast else tensor.chunk(2, axis)
