"""The backend that `torch.compile(model, backend="nbtune")` finds through an entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from autotune.backend.compiled_graph import CompiledGraph
from autotune.backend.telling import FallbackWarning, reports

__all__ = ["FallbackWarning", "backend", "reports"]


def backend(
    graph: fx.GraphModule, inputs: list[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `nbtune.compile`, and `autotune`'s `budget`. `reports()` says what was compiled."""
    return CompiledGraph(graph, inputs, options, mode).call
