"""The sizes, strides, padding and dilation of a convolution's or a pool's window."""

from collections.abc import Sequence
from typing import Any

from compiler.ir.graph import Node


def per_axis(values: Sequence[Any], rank: int) -> list[Any]:
    """One value may stand for all axes."""
    return list(values) * rank if len(values) == 1 else list(values)


def geometry(node: Node, name: str, rank: int) -> list[int]:
    """The argument called `name`, with a value for each axis."""
    values = node.args.get(name, [1]) or node.args["kernel_size"]  # No stride means the window's size.
    return per_axis([values] if isinstance(values, int) else values, rank)
