"""The kernel that writes a call's tensors into the corners of a bucket's inputs, and its true sizes beside them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from compiler.ir.graph import TensorType
from compiler.ir.layout import BITS, ceil_div
from compiler.kernels.source import KernelSource, Parameter

_BLOCK = 512


def pad_in_source(targets: Sequence[TensorType], lengths: Sequence[int]) -> KernelSource:
    """For each target it takes a source, the target, the source's sizes, and the strides of each.

    For each of `lengths` it then takes a vector, and that many 64-bit values to write to it. Nothing in its text
    depends on a size, so all of a graph's buckets share one binary.
    """
    parameters: list[Parameter] = []
    lines = [f"lanes = tl.program_id(0) * {_BLOCK} + tl.arange(0, {_BLOCK})"]

    def pointer(name: str, dtype: torch.dtype) -> str:
        parameters.append(Parameter(name, "input", len(parameters), dtype, alignment=1))
        return name

    def scalars(name: str, count: int, dtype: torch.dtype = torch.int64) -> list[str]:
        names = [f"{name}_{place}" for place in range(count)]
        parameters.extend(Parameter(each, "scalar", 0, dtype, alignment=1) for each in names)
        return names

    for number, target in enumerate(targets):
        bits, rank = BITS[target.dtype.itemsize], len(target.shape)
        source, corner = pointer(f"source{number}", bits), pointer(f"target{number}", bits)
        sizes = scalars(f"size{number}", rank, torch.int32)
        reads, writes = scalars(f"read{number}", rank), scalars(f"write{number}", rank)
        lines += ["rest = lanes", f"{source} += 0 * lanes", f"{corner} += 0 * lanes"]
        for size, read, write in reversed(list(zip(sizes, reads, writes, strict=True))):
            lines += [f"{source} += rest % {size} * {read}", f"{corner} += rest % {size} * {write}", f"rest //= {size}"]
        lines.append(f"inside = lanes < {' * '.join(sizes) or 1}")
        lines.append(f"tl.store({corner}, tl.load({source}, inside), inside)")
    for number, length in enumerate(lengths):
        vector = pointer(f"vector{number}", torch.int64)
        for place, value in enumerate(scalars(f"value{number}", length)):
            lines.append(f"tl.store({vector} + {place}, {value}, tl.program_id(0) == 0)")
    head = f"@triton.jit\ndef pad_in({', '.join(each.name for each in parameters)}):"
    programs = ceil_div(max(each.numel for each in targets), _BLOCK)
    return KernelSource("pad_in", "\n    ".join([head, *lines]) + "\n", tuple(parameters), programs, 4, 1)
