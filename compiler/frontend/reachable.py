"""What a model can reach in Python: its modules, tensors and containers."""

from __future__ import annotations

import dis
import functools
import site
import sys
import sysconfig
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from compiler.support.structure import is_record
from compiler.support.tensors import inner_tensors

_MAX_ITEMS = 10_000  # A longer container is a data set or a vocabulary, and is not entered.
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_CONTAINERS = (dict, list, set, deque, CellType)


class Reachable:
    """A walk from some values through attributes, containers, closures and the globals that their code names."""

    def __init__(self, *starts: Any, enter_modules: bool = True) -> None:
        self._enter_modules = enter_modules
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.containers: list[Any] = []
        self.classes: list[type] = []
        """The user's own, whose methods were followed."""
        self.globals: list[tuple[dict[str, Any], str]] = []
        self.objects: dict[int, Any] = {}
        self.holders: defaultdict[int, list[Any]] = defaultdict(list)
        """For each object's id, those that refer to it."""
        pending = list(reversed(starts))
        while pending:
            value = pending.pop()
            if id(value) not in self.objects:
                self.objects[id(value)] = value
                parts = [part for part in self._visit(value) if type(part) not in _ATOMS]
                for part in parts:
                    self.holders[id(part)].append(value)
                pending.extend(reversed(parts))

    def __contains__(self, value: Any) -> bool:
        return id(value) in self.objects

    @property
    def roots(self) -> list[nn.Module]:
        """The modules that are no other's child."""
        children = {id(child) for module in self.modules for child in vars(module)["_modules"].values()}
        return [module for module in self.modules if id(module) not in children]

    def _visit(self, value: Any) -> Iterable[Any]:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            if (parts := inner_tensors(value)) and not type(value).__module__.startswith("torch."):
                return vars(value), *parts
            has_own = any(not name.startswith("_dynamo") for name in vars(value))  # Tracing marks each weight.
            return (vars(value),) if has_own and type(value) in (Tensor, nn.Parameter) else ()
        elif isinstance(value, _CONTAINERS):
            self.containers.append(value)
            if isinstance(value, CellType) or len(value) <= _MAX_ITEMS:
                return [*contents_of(value), vars(value)] if is_record(value) else contents_of(value)
        elif isinstance(value, tuple):
            return value[:_MAX_ITEMS]
        elif isinstance(value, MethodType):
            return value.__self__, value.__func__
        elif isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, FunctionType):
            return self._visit_function(value)
        elif isinstance(value, type):
            return self._visit_class(value)
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            return (vars(value), type(value)) if self._enter_modules else ()
        elif is_record(value):
            return vars(value), type(value)
        return ()

    def _visit_class(self, kind: type) -> Iterator[Any]:
        if not _is_library(kind.__module__):
            self.classes.append(kind)
            yield from (
                member for name, member in vars(kind).items() if isinstance(member, FunctionType) or name[0] != "_"
            )
        yield from kind.__bases__

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        scope = function.__globals__
        if str(scope.get("__name__")).startswith("compiler."):
            return
        yield from function.__closure__ or ()
        yield function.__defaults__
        if _is_library(scope.get("__name__")):
            return
        for name in global_names(function.__code__):
            self.globals.append((scope, name))
            yield scope.get(name)


def contents_of(container: Any) -> list[Any]:
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict  # A subclass may load items lazily.
        return [part for pair in list(base.items(container)) for part in pair]
    if isinstance(container, CellType):
        try:
            return [container.cell_contents]
        except ValueError:
            return []
    return list(container)


@functools.cache
def _is_library(module_name: str | None) -> bool:
    """An installed package's globals are its own caches and registries, not the model's state."""
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if module_name == "__main__":
        return False
    if str(module_name).partition(".")[0] == "torch":  # Also where it is built from source.
        return True
    if file is None:
        return module_name in sys.builtin_module_names
    installed = {sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()}
    # Windows also lists the environment's root, which may be the user's project.
    return any(map(Path(file).is_relative_to, installed - set(site.PREFIXES)))


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    nested = [name for inner in code.co_consts if isinstance(inner, CodeType) for name in global_names(inner)]
    return list(dict.fromkeys(names + nested))
