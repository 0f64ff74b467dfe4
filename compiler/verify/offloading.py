"""Keeps a wide reference's saved activations within the memory that eager's take."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from compiler.support.tensors import is_plain_tensor, storage_address
from compiler.support.torch_private import version_of, without_modes

_LEAST_BYTES, _LEAST_TENSOR_BYTES = 512 << 20, 1 << 20
_SHARE = 1.6  # Of eager's bytes. The reference saves twice as many, and each of its ops needs more room.


@dataclass(eq=False)
class _Parked:
    """The bytes of one storage, which several saved tensors may view."""

    values: Tensor
    device: torch.device
    version: int


def offloading(eager_bytes: int, inputs: Sequence[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Parks on the host what autograd saves first, and so needs last. `eager_bytes` are all that eager saves."""
    if eager_bytes < _LEAST_BYTES or not hasattr(os, "sysconf"):  # Windows has none, so its free memory is unknown.
        return contextlib.nullcontext()
    left = min(_SHARE * eager_bytes, os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)
    resident = set(map(storage_address, inputs))
    parked: weakref.WeakKeyDictionary[torch.UntypedStorage, _Parked] = weakref.WeakKeyDictionary()

    def park(tensor: Tensor) -> _Parked | None:
        nonlocal left
        storage = tensor.untyped_storage()
        if (found := parked.get(storage)) and found.version == version_of(tensor):
            return found
        if storage_address(tensor) in resident or not _LEAST_TENSOR_BYTES <= storage.nbytes() <= left:
            return None
        left -= storage.nbytes()
        values = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage).to("cpu", copy=True)
        parked[storage] = found = _Parked(values, tensor.device, version_of(tensor))
        return found

    def pack(tensor: Tensor) -> Any:
        with without_modes():
            if is_plain_tensor(tensor) and not tensor.is_complex() and (found := park(tensor)):
                return found, tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
            return tensor.detach()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        found, dtype, view = packed
        with without_modes():
            return cast(Tensor, found.values.to(found.device).view(dtype).as_strided(*view))

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
