"""Keeps a wide reference's saved activations within the memory that eager's take."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.support.tensors import is_plain_tensor, storage_address
from compiler.support.torch_private import without_modes

_LEAST_BYTES, _LEAST_TENSOR_BYTES = 512 << 20, 4 << 20


def offloading(nbytes: int, inputs: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Parks the first `nbytes` that autograd saves on the host. They are the last that it needs again."""
    if nbytes < _LEAST_BYTES:
        return contextlib.nullcontext()
    left = min(nbytes, os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)
    resident = set(map(storage_address, inputs))

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        nonlocal left
        with without_modes():
            is_own = is_plain_tensor(tensor) and storage_address(tensor) not in resident
            # A copy of one with gaps would have other strides.
            if is_own and _LEAST_TENSOR_BYTES <= tensor.nbytes == tensor.untyped_storage().nbytes() <= left:
                left -= tensor.nbytes
                return tensor.detach().to("cpu", copy=True), tensor.device
            return tensor.detach(), tensor.device

    def unpack(packed: tuple[Tensor, torch.device]) -> Tensor:
        with without_modes():
            return packed[0].to(packed[1])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
