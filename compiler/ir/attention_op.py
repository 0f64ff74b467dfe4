"""Attention as one op on every device. Otherwise torch lowers SDPA to a different op for each backend."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from compiler.support.autocast import NO_AUTOCAST, autocasting
from compiler.support.torch_private import call_composite, replacing_composite

_SDPA = torch.ops.aten.scaled_dot_product_attention.default


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    # This serves fake tensors too: the choice of backend, and so the result's strides, are eager's.
    grouped = query.dim() == key.dim() == value.dim() > 2 and min(key.size(-3), value.size(-3)) < query.size(-3)
    with autocasting(NO_AUTOCAST):
        return call_composite(_SDPA, query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=grouped)


_library = torch.library.Library("nbtune", "FRAGMENT")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale) -> Tensor"
)
_library.impl("attention", _attention, "CompositeExplicitAutograd")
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
