"""The arithmetic and the memory traffic that an op cannot do without."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import flop_counter

from compiler.fusion.spec import KernelSpec
from compiler.ir.serialization import dtype_name

# By the names that GCC, Clang and MSVC give the C++ types.
_DTYPES = {
    "float": torch.float32,
    "double": torch.float64,
    "c10::Half": torch.float16,
    "c10::BFloat16": torch.bfloat16,
    "long int": torch.int64,
    "long": torch.int64,
    "long long": torch.int64,
    "__int64": torch.int64,
    "int": torch.int32,
    "short int": torch.int16,
    "short": torch.int16,
    "signed char": torch.int8,
    "unsigned char": torch.uint8,
    "bool": torch.bool,
    "c10::complex<float>": torch.complex64,
    "c10::complex<double>": torch.complex128,
}
_DTYPES |= {f"struct {name}": dtype for name, dtype in _DTYPES.items() if name.startswith("c10::")}
_GATHERS = ("aten::embedding", "aten::index", "aten::gather", "aten::take")
_SCATTERS = ("aten::index_", "aten::scatter", "aten::_index_put")
_MAKERS = ("aten::empty", "aten::new_empty", "aten::resize_", "aten::detach_", "aten::squeeze_", "aten::unsqueeze_")


class Work(NamedTuple):
    flops: int = 0
    """Of GEMMs, convolutions and attention, as `torch.utils.flop_counter` counts them."""
    nbytes: int = 0
    """Each operand read once, and each result written once."""
    dtype: str = ""
    """That of the arithmetic."""


def work_of_spec(spec: KernelSpec) -> Work:
    return Work(spec.flops, spec.nbytes, dtype_name(spec.anchors[0].dtype) if spec.flops else "")


def arithmetic(name: str, details: Mapping[str, Any]) -> Work | None:
    """An op's FLOPs, from the arguments that the profiler recorded. None if there is no formula for it."""
    try:
        flops = _flops(name.removeprefix("aten::"), details["Input Dims"], details.get("Concrete Inputs", []))
    except (KeyError, IndexError, TypeError, ValueError, AssertionError, RuntimeError):  # Nested tensors, say.
        return None
    dtype = _DTYPES.get(details["Input type"][0]) if flops else None
    return Work(flops, 0, dtype_name(dtype)) if dtype else None


def traffic(name: str, details: Mapping[str, Any], result_bytes: int) -> int:
    """An op's bytes read and written. The trace has no result shapes, so what it left allocated stands for them."""
    operands = list(_operand_bytes(details, result_bytes))
    if name.startswith(_MAKERS):
        return 0
    if name.endswith("_") and not name.endswith("__") and operands:
        written = min(operands[0], sum(operands[1:])) if name.startswith(_SCATTERS) else operands[0]
        overwrites = name.startswith(("aten::copy_", "aten::fill_", "aten::zero_", *_SCATTERS))
        return sum(operands[1:]) + (written if overwrites else 2 * written)
    if result_bytes <= 0:
        return 0
    if name.endswith("_like"):
        return result_bytes
    return result_bytes + (result_bytes if name.startswith(_GATHERS) else sum(operands))


def _flops(op: str, shapes: list[Any], values: list[str]) -> int:
    if op in ("mm", "bmm", "addmm", "baddbmm", "_addmm_activation"):
        left, right = shapes[:2] if op in ("mm", "bmm") else shapes[1:3]
        return 2 * math.prod(left) * right[-1]
    if op == "convolution":
        stride, padding, dilation, transposed = (json.loads(value.lower()) for value in values[3:7])
        image, filters = shapes[:2]
        result = image if transposed else [*image[:2], *_positions(image[2:], filters[2:], stride, padding, dilation)]
        return flop_counter.conv_flop_count(image, filters, result, transposed)
    if op == "convolution_backward":
        transposed, wanted = (json.loads(values[place].lower()) for place in (7, 10))
        return flop_counter.conv_flop_count(shapes[1], shapes[2], shapes[0], transposed) * sum(wanted[:2])
    if op == "scaled_dot_product_attention":
        query, key, value = ((1, math.prod(shapes[0][:-2]), *shape[-2:]) for shape in shapes[:3])
        return flop_counter.sdpa_flop_count(query, key, value)
    if op in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        return 2 * math.prod(shapes[0][:-1]) * sum(math.prod(weight) for weight in shapes[2] if len(weight) == 2)
    return 0


def _positions(sizes: list[int], window: list[int], *settings: list[int]) -> list[int]:
    spread = (setting * len(sizes) if len(setting) == 1 else setting for setting in settings)
    dimensions = zip(sizes, window, *spread, strict=True)
    return [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in dimensions]


def _operand_bytes(details: Mapping[str, Any], result_bytes: int) -> Iterator[int]:
    shapes = details.get("Input Dims", [])
    layouts = details.get("Input Strides") or [[]] * len(shapes)
    for kind, shape, strides in zip(details.get("Input type", []), shapes, layouts, strict=False):
        if kind == "TensorList":  # Its dtypes are not recorded. `cat` and its kin read what they write.
            yield max(result_bytes, 0)
        elif kind in _DTYPES:
            broadcast = {dimension for dimension, stride in enumerate(strides) if stride == 0}
            sizes = (size for dimension, size in enumerate(shape) if dimension not in broadcast)
            yield math.prod(sizes) * _DTYPES[kind].itemsize
