"""Questions about a tensor of the user's."""

import torch


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Whether shape, strides and dtype say all there is to say about it. Fake tensors count."""
    special = tensor.is_nested or tensor.is_quantized or hasattr(tensor, "__tensor_flatten__")
    return tensor.layout == torch.strided and not (special or tensor.is_conj() or tensor.is_neg())


def storage_address(tensor: torch.Tensor) -> int:
    """The same for all views of one tensor."""
    return tensor.untyped_storage().data_ptr()
