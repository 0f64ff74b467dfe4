"""Attention as one op on every device. Otherwise torch lowers SDPA to a different op for each backend.

A pass may give a node of this op two hints, as further arguments. They never change its result, and ATen ignores them.

- `tile_order` lists the mask's tiles for each `MASK_TILE` queries: the full ones, then the mixed, then the empty. An
  entry is the tile's kind times the length of the list, plus its place along the keys.
- `key_norms` bounds the keys' Euclidean norms. It is not finite if any key or value is not.

In a decoding step on our own cache it may instead have `first_key` and `last_key`: for each row of the batch, the first
and the last key that the mask lets through. With none, the last is -1.

Handwritten attention has them on its second GEMM. There `key_norms` includes the scale of the scores.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from compiler.support.autocast import NO_AUTOCAST, autocasting
from compiler.support.torch_private import call_composite, replacing_composite

_SDPA = torch.ops.aten.scaled_dot_product_attention.default

SHORT_SEQUENCE = 256
"""Up to this many keys, launches and loops cost more than skipping tiles saves."""
MASK_TILE = 64
FULL, MIXED, EMPTY = range(3)


def hiding_depth(mask: torch.dtype) -> float:
    """How far below zero an additive mask hides a key, if the scores and the row's peak are within a quarter of it."""
    return 2.0**15 if mask == torch.float16 else 2.0**29


def _are_grouped(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return query.dim() == key.dim() == value.dim() > 2 and min(key.size(-3), value.size(-3)) < query.size(-3)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    # This serves fake tensors too: the choice of backend, and so the result's strides, are eager's.
    grouped = _are_grouped(query, key, value)
    with autocasting(NO_AUTOCAST):
        return call_composite(_SDPA, query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=grouped)


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    """Repeats grouped keys where flash attention cannot run, since torch might then hold every score in memory."""
    if query.is_cuda and _are_grouped(query, key, value) and key.size(-2) > SHORT_SEQUENCE:
        cuda = torch.backends.cuda
        if not cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, mask, 0.0, is_causal, True)):
            key, value = (each.repeat_interleave(query.size(-3) // each.size(-3), -3) for each in (key, value))
    return _attention(query, key, value, mask, is_causal, scale)


_library = torch.library.Library("nbtune", "FRAGMENT")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale) -> Tensor"
)
_library.impl("attention", _fused_attention, "CompositeExplicitAutograd")
torch.library.register_fake("nbtune::attention", _attention, lib=_library)

attention = torch.ops.nbtune.attention.default


def keeping_attention_whole() -> AbstractContextManager[None]:
    """While tracing, turn each `scaled_dot_product_attention`, however deep in torch, into our op."""
    return replacing_composite(_SDPA, _redirect)


def _redirect(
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
    needs_gradient = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (query, key, value, attn_mask)
    )
    if dropout_p or needs_gradient:
        return call_composite(
            _SDPA, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return attention(query, key, value, attn_mask, is_causal, scale)
