"""Finds sizes whose expressions have outgrown SymPy.

Padding to a multiple names a size twice, so a model that does it at each stage doubles the expression each time.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from compiler.capture.fx_graphs import example_value
from compiler.capture.symbols_private import expression_of

_MOST_TERMS = 100  # Strided convolutions and one round of windows need up to 50. At 400, an op takes a second.


def overgrown_size(graph: fx.Graph) -> tuple[str, int] | None:
    """If the last op's result has one: the source of the tensor that is most to blame, and its dimension."""
    value = example_value(next(iter(reversed(graph.nodes)), None))
    for size in value.shape if isinstance(value, Tensor) and not value.is_nested else [value]:
        if isinstance(size, torch.SymInt):
            terms = list(sympy.preorder_traversal(expression_of(size)))
            if len(terms) > _MOST_TERMS:
                [(symbol, _)] = Counter(term for term in terms if term.is_Symbol).most_common(1)
                env: Any = size.node.shape_env
                source: Any = next(iter(env.var_to_sources.get(symbol, ())), None)
                return (source.base.name, source.idx) if hasattr(source, "idx") else ("", 0)
    return None
