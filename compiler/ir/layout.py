"""Shapes and strides: how a tensor lies in memory."""

import math
from collections.abc import Sequence

import torch

from compiler.ir.graph import TensorType

ALIGNMENT = 16
"""In bytes: a thread's widest load, and the alignment of every buffer."""
SECTOR = 32
"""In bytes: the least that a GPU reads from memory, or writes to it."""
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By an element's size, the integer type that holds its bits."""

Strides = tuple[int, ...]


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def round_up(size: int, grain: int) -> int:
    return ceil_div(size, grain) * grain


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [size if position == dim % len(shape) else old for position, old in enumerate(shape)]


def collapsed(shape: Sequence[int], dims: Sequence[int]) -> list[int]:
    return [1 if dim in dims else size for dim, size in enumerate(shape)]


def size_along(shape: Sequence[int], dims: Sequence[int]) -> int:
    return math.prod(shape[dim] for dim in dims)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Strides:
    """Strides without gaps, for dimensions listed outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def memory_order(strides: Sequence[int]) -> list[int]:
    """Dimensions from outermost to innermost. Broadcast ones come first."""
    return sorted(range(len(strides)), key=lambda dim: (strides[dim] != 0, -strides[dim]))


def channels_last(shape: Sequence[int]) -> Strides:
    return dense_strides(shape, [0, *range(2, len(shape)), 1])


def same_layout(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def densified(shape: Sequence[int], strides: Sequence[int]) -> Strides:
    """Strides with the same dimension order, and no gaps or overlaps."""
    dense = dense_strides(shape, memory_order(strides))
    return tuple(strides) if same_layout(shape, strides, dense) else dense


def is_dense(tensor: TensorType) -> bool:
    return densified(tensor.shape, tensor.strides) == tensor.strides


def allocate(tensor: TensorType, device: torch.device) -> torch.Tensor:
    """An empty tensor of this type. `device` says which GPU to use if the type is on one."""
    where = device if tensor.device == device.type else torch.device(tensor.device)
    return torch.empty_strided(tensor.shape, tensor.strides, dtype=tensor.dtype, device=where)


def conform(tensor: torch.Tensor, strides: Strides, alignment: int = ALIGNMENT) -> torch.Tensor:
    """The same values, aligned and with these strides. Copies only if it must."""
    if same_layout(tensor.shape, tensor.stride(), strides) and tensor.data_ptr() % alignment == 0:
        return tensor
    writable = strides if _is_apart(tensor.shape, strides) else densified(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, writable).copy_(tensor)


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the two tensors' address ranges intersect, even if only in their gaps."""
    starts = one.data_ptr(), other.data_ptr()
    ends = starts[0] + TensorType.of(one).nbytes, starts[1] + TensorType.of(other).nbytes
    return one.device == other.device and max(starts) < min(ends)


def _is_apart(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether no two elements share an address."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True
