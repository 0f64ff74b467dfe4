"""Where in the user's program something happened."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from torch import nn
from torch.optim import Optimizer

from compiler.frontend.jobs.holdings import name_of

Shares = tuple[tuple[tuple[str, ...], float], ...]
"""Modules' paths, each with its share of something."""


class Line(NamedTuple):
    file: str
    number: int


class Place(NamedTuple):
    lines: tuple[Line, ...] = ()
    """The lines outside torch that were running, the innermost last."""
    module: tuple[str, ...] = ()
    """The path of the innermost module. The profiled model's own is empty."""
    phase: Literal["", "backward", "optimizer"] = ""
    updated: Shares = ()
    """In an optimiser's step, whose parameters it updates."""


class ModulePaths:
    """Names modules as `named_modules` does. One outside the model goes by its variable, or else by its class."""

    def __init__(self, model: nn.Module | None, others: Iterable[nn.Module], variables: Mapping[str, object]) -> None:
        self.kinds: dict[tuple[str, ...], str] = {}
        """The class at each path."""
        self._variables, self._roots = variables, [*([] if model is None else [model]), *others]
        self._known: dict[int, tuple[nn.Module, tuple[str, ...]]] = {}
        if model is not None:
            self._adopt(model, ())

    def path_of(self, running: Iterable[nn.Module], within: str = "") -> tuple[str, ...]:
        """The path of the innermost running module, or of the one that a compiled step names."""
        path: tuple[str, ...] = ()
        innermost = []
        for module in running:
            path, innermost = self._path(module, path), [module]
        for root in [*innermost, *self._roots] if within else ():
            with contextlib.suppress(AttributeError):
                module = root.get_submodule(within)
                return self._path(module, self._path(root, path))
        return (*path, *within.split(".")) if within else path

    def shares_of(self, optimizer: Optimizer) -> Shares:
        """Each known module's share of the elements that the optimiser updates."""
        sizes = {
            id(each): each.numel() for group in optimizer.param_groups for each in group["params"] if each.requires_grad
        }
        total = sum(sizes.values())
        owned = (
            (path, sum(sizes.pop(id(each), 0) for each in module.parameters(False)))
            for module, path in self._known.values()
        )
        return tuple((path, size / total) for path, size in owned if size)

    def _path(self, module: nn.Module, caller: tuple[str, ...]) -> tuple[str, ...]:
        if _identity(module) not in self._known:
            self._adopt(module, self._free_path(module, caller))
        return self._known[_identity(module)][1]

    def _free_path(self, module: nn.Module, caller: tuple[str, ...]) -> tuple[str, ...]:
        name = name_of(module, self._variables)
        name = type(module).__name__ if name.startswith("_") or (caller and "." in name) else name
        return (*caller, *name.split("."))

    def _adopt(self, root: nn.Module, path: tuple[str, ...]) -> None:
        for name, module in root.named_modules():
            own = (*path, *name.split(".")) if name else path
            self._known.setdefault(_identity(module), (module, own))
            self.kinds.setdefault(own, type(module).__name__)


def _identity(module: nn.Module) -> int:
    """A compiled model shares its attributes with the original."""
    return id(vars(module))
