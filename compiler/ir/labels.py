"""Shapes and dtypes in a few words, for reports and stored files."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compiler.ir.graph import TensorType
from compiler.ir.serialization import dtype_name


def inputs_label(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """A short label for a call: the shapes and dtypes of its first three tensors."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor) and not value.is_nested]
    return types_label(tensors)


def types_label(tensors: Sequence[torch.Tensor | TensorType]) -> str:
    return ", ".join(f"{'x'.join(map(str, each.shape)) or 'scalar'} {dtype_name(each.dtype)}" for each in tensors[:3])
