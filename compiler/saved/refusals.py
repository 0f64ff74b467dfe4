"""Refuses to save what a file cannot hold: graph breaks and hooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from compiler.engine.settings import Fallback
from compiler.frontend.reachable import Reachable
from compiler.saved.errors import SavedModelError, require
from compiler.support.torch_private import has_global_hooks, has_hooks


def refuse_breaks(fallbacks: Sequence[Fallback]) -> None:
    if breaks := [fallback for fallback in fallbacks if fallback.kind == "graph_break"]:
        more = f" The report lists {len(breaks) - 1} more." if len(breaks) > 1 else ""
        raise SavedModelError(
            f"Cannot save a model with a graph break, since a file holds no Python. It breaks at {breaks[0].where}:\n"
            f"{breaks[0].reason}\nRewrite that line with tensor ops, or move it out of the model.{more}"
        )


def refuse_hooks(model: Any, reachable: Reachable) -> None:
    require(not has_global_hooks(), "a hook is registered for all modules, and a file cannot hold hooks")
    is_module = isinstance(model, nn.Module)
    paths = {id(module): path for path, module in model.named_modules()} if is_module else {}
    for module in ([model] if is_module else []) + reachable.modules:
        name = paths.get(id(module)) or type(module).__name__
        require(not has_hooks(module), f"the module {name} has a hook, which a file cannot hold")
    if is_module and type(model).__call__ is not nn.Module.__call__:
        raise SavedModelError(
            "Cannot save the model, because its class has its own __call__, and only forward is compiled.\n"
            "Compile and save a function that calls it: nbtune.compile(lambda x: model(x), x)."
        )
