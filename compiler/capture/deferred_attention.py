"""Attention with gradients or dropout, in a graph with symbolic sizes: one op for each pass.

Torch's choice of a backend, and its alignment of a mask, depend on sizes that only a bucket has. So these ops are
padded first, and `library_attention` then replaces them. They never run.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from compiler.capture.symbols_private import hint_of
from compiler.ir.attention_op import attention
from compiler.ir.layout import memory_order
from compiler.support.autocast import NO_AUTOCAST, autocasting
from compiler.support.torch_private import call_composite, replacing_composite

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask"
_OPTIONS = "float dropout_p, bool is_causal, float? scale, bool enable_gqa, bool[] wanted"
"""`wanted` tells for each operand whether it needs a gradient."""

_library = torch.library.Library("nbtune", "FRAGMENT")
_library.define(f"attention_forward({_OPERANDS}, {_OPTIONS}) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.define(f"attention_backward(Tensor gradient, Tensor result, {_OPERANDS}, {_OPTIONS}) -> Tensor[]")


def deferring_attention() -> AbstractContextManager[None]:
    """While tracing, turn each `scaled_dot_product_attention` into one of our ops."""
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
    operands = query, key, value, attn_mask
    wanted = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in operands]
    if dropout_p or any(wanted):
        return torch.ops.nbtune.attention_forward(*operands, dropout_p, is_causal, scale, enable_gqa, wanted)
    return attention(*operands, is_causal, scale)


def _fake_forward(*args: Any) -> Tensor:
    """In the layout that eager gives the traced call. Asking for that with symbolic sizes would put guards on them."""
    (query, key, value, _), (dropout_p, is_causal, scale, enable_gqa, wanted) = args[:4], args[4:]
    operands = list(map(_at_traced_sizes, args[:4], wanted))
    with autocasting(NO_AUTOCAST), torch.set_grad_enabled(any(wanted)):
        result = call_composite(_SDPA, *operands, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    shape = [*query.shape[:-1], value.size(-1)]
    if result.shape != tuple(map(hint_of, shape)):
        shape[:-2] = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    return torch.empty_permuted(shape, memory_order(result.stride()), dtype=result.dtype, device=result.device)


def _at_traced_sizes(tensor: Tensor | None, requires_grad: bool) -> Tensor | None:
    if tensor is None:
        return None
    shape, strides = (list(map(hint_of, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return tensor.new_empty_strided(shape, strides).requires_grad_(requires_grad)


def _fake_backward(gradient: Tensor, result: Tensor, *args: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each, is_wanted in zip(args[:4], args[-1], strict=True) if is_wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    found = iter(torch.ops.nbtune.attention_backward(gradient, *ctx.saved_tensors, *ctx.options))
    return *(next(found) if is_wanted else None for is_wanted in ctx.options[-1]), *[None] * len(ctx.options)


torch.library.register_fake("nbtune::attention_forward", _fake_forward, lib=_library)
torch.library.register_fake("nbtune::attention_backward", _fake_backward, lib=_library)
torch.library.register_autograd("nbtune::attention_forward", _backward, setup_context=_save, lib=_library)
