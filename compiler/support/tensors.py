"""Small helpers for inspecting and copying tensors."""

from typing import Any

import torch


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary strided tensor, fully described by shape, strides and dtype. Fake tensors count."""
    special = tensor.is_nested or tensor.is_quantized or hasattr(tensor, "__tensor_flatten__")
    return tensor.layout == torch.strided and not (special or tensor.is_conj() or tensor.is_neg())


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Those that a traceable subclass is made of."""
    names = tensor.__tensor_flatten__()[0] if hasattr(type(tensor), "__tensor_flatten__") else ()
    return [part for name in names if isinstance(part := getattr(tensor, name), torch.Tensor)]


def storage_address(tensor: torch.Tensor) -> int:
    """The same for all views of one tensor."""
    return tensor.untyped_storage().data_ptr()


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """A detached copy with the same strides (gaps and overlaps included) and the same Python attributes."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    extent = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        copy = tensor.as_strided((extent,), (1,)).clone().as_strided(tensor.shape, tensor.stride()).detach()
    vars(copy).update(vars(tensor))
    return copy
