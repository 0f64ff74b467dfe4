"""What a model can reach in Python: its modules, tensors and containers, and how to put them back."""

from __future__ import annotations

import dis
import functools
import operator
import site
import sys
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Generator, Tensor, amp, nn, optim

from compiler.capture.structure import is_record

_MAX_ITEMS = 10_000  # A longer container is a data set or a vocabulary: only its own length is watched.
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_MISSING = object()
_CONTAINERS = (dict, list, set, deque, CellType)
_TRAINERS = (optim.Optimizer, optim.lr_scheduler.LRScheduler, amp.GradScaler)  # Torch's own, yet a step changes them.


class Reachable:
    """A walk from some values through attributes, containers, closures and the globals that their code names."""

    def __init__(self, *starts: Any, enter_modules: bool = True) -> None:
        self._enter_modules = enter_modules
        self.generators: list[Generator] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self._contents: list[tuple[Any, list[Any]]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._seen: dict[int, Any] = {}
        self._classes: set[type] = set()
        pending = list(reversed(starts))
        while pending:
            value = pending.pop()
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending.extend(reversed(list(self._visit(value))))

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen

    @property
    def roots(self) -> list[nn.Module]:
        """The modules that are no other's child."""
        children = {id(child) for module in self.modules for child in module.children()}
        return [module for module in self.modules if id(module) not in children]

    def outline(self) -> list[Any]:
        """Equal for two walks that differ only in which tensors they found, and in those tensors' values."""
        places = {identity: place for place, identity in enumerate(self._seen)}

        def named(parts: Iterable[Any]) -> list[Any]:
            return [repr(part) if type(part) in _ATOMS else places.get(id(part)) for part in parts]

        def described(value: Any) -> Any:
            if isinstance(value, tuple):
                return type(value), named(value[:_MAX_ITEMS])
            is_entered = (
                isinstance(value, (Tensor, nn.Module, *_CONTAINERS)) or id(getattr(value, "__dict__", 0)) in places
            )
            return type(value) if is_entered else (id(value), value)

        contents = [named(parts[:_MAX_ITEMS]) for _, parts in self._contents]
        return [*map(described, self._seen.values()), *contents, named(value for _, _, value in self._globals)]

    def changes(self) -> Changes:
        return Changes(
            [(container, before) for container, before in self._contents if _differs(_contents_of(container), before)],
            [(scope, name, before) for scope, name, before in self._globals if scope.get(name, _MISSING) is not before],
        )

    def _visit(self, value: Any) -> Iterable[Any]:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, Generator):
            self.generators.append(value)
        elif isinstance(value, _CONTAINERS):
            contents = _contents_of(value)
            self._contents.append((value, contents))
            if len(contents) <= _MAX_ITEMS:
                return [*contents, vars(value)] if is_record(value) else contents
        elif isinstance(value, tuple):
            return value[:_MAX_ITEMS]
        elif isinstance(value, MethodType):
            return value.__self__, value.__func__
        elif isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        elif isinstance(value, FunctionType):
            return self._visit_function(value)
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            return (vars(value), *self._methods(type(value))) if self._enter_modules else ()
        elif isinstance(value, _TRAINERS):
            return (vars(value),)
        elif not isinstance(value, type) and is_record(value) and not _is_shared_by_threads(value):
            return vars(value), *self._methods(type(value))
        return ()

    def _methods(self, kind: type) -> Iterator[Any]:
        for cls in kind.__mro__:
            if cls not in self._classes:
                self._classes.add(cls)
                if not _is_library(cls.__module__):
                    yield from (member for member in vars(cls).values() if isinstance(member, FunctionType))

    def _visit_function(self, function: FunctionType) -> Iterator[Any]:
        scope = function.__globals__
        if str(scope.get("__name__")).startswith("compiler."):
            return
        yield from function.__closure__ or ()
        yield function.__defaults__
        if _is_library(scope.get("__name__")):
            return
        for name in _global_names(function.__code__):
            self._globals.append((scope, name, scope.get(name, _MISSING)))
            yield scope.get(name)


class Replacement(NamedTuple):
    holder: dict[Any, Any]
    key: Any
    old: Any
    new: Any


class Changes:
    """The containers and globals that differ from when they were walked."""

    def __init__(self, contents: list[tuple[Any, list[Any]]], names: list[tuple[dict[str, Any], str, Any]]) -> None:
        self._contents, self._names = contents, names
        self.replacements = [] if names else _replacements(contents)
        """The attributes and entries that have new values, if nothing else changed."""

    def __bool__(self) -> bool:
        return bool(self._contents or self._names)

    def undo(self) -> None:
        for container, before in self._contents:
            _refill(container, before)
        for scope, name, value in self._names:
            if value is _MISSING:
                scope.pop(name, None)
            else:
                scope[name] = value


def _replacements(changed: list[tuple[Any, list[Any]]]) -> list[Replacement]:
    found = []
    for container, before in changed:
        now = _contents_of(container)
        if not isinstance(container, dict) or _differs(now[::2], before[::2]):
            return []
        entries = zip(before[::2], before[1::2], now[1::2], strict=True)
        found += [Replacement(container, key, old, new) for key, old, new in entries if old is not new]
    return found


def _is_shared_by_threads(record: Any) -> bool:
    """A logger or a progress bar changes for reasons of its own, and must not be put back."""
    return any(type(part).__module__ in ("_thread", "threading") for part in vars(record).values())


def _contents_of(container: Any) -> list[Any]:
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict  # A subclass may load items lazily.
        return [part for pair in base.items(container) for part in pair]
    if isinstance(container, CellType):
        try:
            return [container.cell_contents]
        except ValueError:
            return []
    return list(container)


def _differs(now: list[Any], before: list[Any]) -> bool:
    return len(now) != len(before) or not all(map(operator.is_, now, before))


def _refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, CellType):
        if contents:
            container.cell_contents = contents[0]
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


@functools.cache
def _is_library(module_name: str | None) -> bool:
    """An installed package's globals are its own caches and registries, not the model's state."""
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if module_name == "__main__":
        return False
    if file is None:
        return module_name in sys.builtin_module_names
    installed = {sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()}
    # Windows also lists the environment's root, which may be the user's project.
    return any(map(Path(file).is_relative_to, installed - set(site.PREFIXES)))


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    nested = [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _global_names(inner)]
    return list(dict.fromkeys(names + nested))
