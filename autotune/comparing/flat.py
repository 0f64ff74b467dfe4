"""A call as a module from tensors to tensors, since exporters know few containers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from compiler.support.structure import Structure, builder, tensors_in


class Flat(nn.Module):
    """Wraps `function`. `roots` own the weights that it reads; `arguments` is the structure of `(args, kwargs)`."""

    def __init__(self, function: Callable[..., Any], roots: Sequence[nn.Module], arguments: Structure) -> None:
        super().__init__()
        self.roots = nn.ModuleList(roots)
        self.training = False  # `eval()` would reach the user's modules.
        build = builder(arguments)

        def call(tensors: Sequence[Tensor]) -> Any:
            args, kwargs = build(tensors)
            return function(*args, **kwargs)

        self._call = call  # A closure, or a `function` that is a module would become a child.

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors_in(self._call(tensors)))
