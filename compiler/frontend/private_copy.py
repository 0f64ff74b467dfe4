"""A copy of a call that can be repeated: all that the call changes is its own, and the rest is shared."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from compiler.frontend.reachable import Reachable, contents_of
from compiler.support.tensors import copy_of, is_plain_tensor, storage_address

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class NotCopyableError(Exception):
    """The call changes something that belongs to a class, a module of Python's or the like."""


class PrivateCopy:
    def __init__(
        self, call: Call, changed: Sequence[Any], written: Sequence[Tensor], aliased: Sequence[Tensor] = ()
    ) -> None:
        """Each of `aliased` becomes a new leaf on the same memory, with none of its hooks or history."""
        own_memory = set(map(id, written))
        self._aliased = set(map(id, aliased)) - own_memory
        self._copies: dict[int, Any] = {}
        self._to_copy: set[int] = set()
        if changed or written or aliased:
            self._find_holders(Reachable(call), changed, written, aliased)
        self.function, self.args, self.kwargs = self._copy(call)
        self.written, self.aliased = ([self._copies[id(each)] for each in group] for group in (written, aliased))
        own = [self._copies[id(each)] for each in changed]
        containers = [each if isinstance(each, dict | list | set | deque | CellType) else vars(each) for each in own]
        self._contents = [(each, contents_of(each)) for each in containers]
        self._counters = [(each, each.clone()) for each in self.written if not each.is_floating_point()]

    def rewinding(self, call: Callable[[], Any]) -> Callable[[], Any]:
        """`call`, followed by `rewind` if there is need."""
        if not (self._contents or self._counters):
            return call

        def call_and_rewind() -> Any:
            result = call()
            self.rewind()
            return result

        return call_and_rewind

    def rewind(self) -> None:
        """As far as the next call would notice: a cache would grow, or a position run past its end."""
        for container, contents in self._contents:
            _fill(container, contents)
        with torch.inference_mode():  # It alone may write to every kind of tensor.
            for counter, start in self._counters:
                counter.data.copy_(start)

    def _find_holders(
        self, reachable: Reachable, changed: Sequence[Any], written: Sequence[Tensor], aliased: Sequence[Tensor]
    ) -> None:
        storages = {storage_address(each) for each in written}
        sharing = [each for each in reachable.tensors if is_plain_tensor(each) and storage_address(each) in storages]
        if len(sharing) > len(storages) or not all(each in reachable for each in (*changed, *written, *aliased)):
            raise NotCopyableError
        pending = [*changed, *written, *aliased]
        pending += [vars(each) for each in changed if hasattr(each, "__dict__") and vars(each) in reachable]
        while pending:
            if id(value := pending.pop()) not in self._to_copy:
                self._to_copy.add(id(value))
                pending += reachable.holders[id(value)]
        # A subclass can stand in for a class whose methods name a changed global, but not for a base of another.
        for kind in (
            each for each in reachable.objects.values() if isinstance(each, type) and id(each) in self._to_copy
        ):
            hooks = any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1])
            is_base = any(isinstance(holder, type) for holder in reachable.holders[id(kind)])
            if hooks or is_base or type(kind) is not type or any(each is kind for each in changed):
                raise NotCopyableError

    def _copy(self, value: Any) -> Any:
        if id(value) in self._copies or id(value) not in self._to_copy:
            return self._copies.get(id(value), value)
        own: Any
        if isinstance(value, Tensor):
            own = (value.detach() if id(value) in self._aliased else copy_of(value)).requires_grad_(value.requires_grad)
            own = nn.Parameter(own, own.requires_grad) if isinstance(value, nn.Parameter) else own
            vars(own).update(vars(value))
        elif isinstance(value, tuple):
            own = getattr(type(value), "_make", type(value))(map(self._copy, value))
        elif isinstance(value, MethodType):
            own = MethodType(self._copy(value.__func__), self._copy(value.__self__))
        elif isinstance(value, functools.partial):
            own = functools.partial(self._copy(value.func), *self._copy(value.args), **self._copy(value.keywords))
        else:
            return self._copy_mutable(value)
        return self._copies.setdefault(id(value), own)

    def _copy_mutable(self, value: Any) -> Any:
        """Entered in the table before it is filled, since it may be part of a cycle."""
        own: Any
        if isinstance(value, FunctionType):
            named = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            # `super()` needs the original `__class__`.
            cells = [cell for name, cell in named if id(cell) in self._to_copy and name != "__class__"]
            unfilled = [cell for cell in cells if id(cell) not in self._copies]
            self._copies |= {id(cell): CellType() for cell in unfilled}
            closure = tuple(self._copies.get(id(cell), cell) for cell in value.__closure__ or ())
            own = self._copies[id(value)] = FunctionType(value.__code__, {**value.__globals__}, None, None, closure)
            own.__defaults__, own.__kwdefaults__ = self._copy(value.__defaults__), value.__kwdefaults__
            own.__globals__.update({name: self._copy(each) for name, each in list(value.__globals__.items())})
            for cell in unfilled:
                _fill(self._copies[id(cell)], list(map(self._copy, contents_of(cell))))
        elif isinstance(value, type):
            own = self._copies[id(value)] = type(value.__name__, (value,), {"__module__": value.__module__})
            for name, member in vars(value).items():
                if id(member) in self._to_copy:
                    setattr(own, name, self._copy(member))
        elif isinstance(value, dict | list | set | deque):
            own = self._copies[id(value)] = copy.copy(value)
            _fill(own, list(map(self._copy, contents_of(value))))
        elif not hasattr(value, "__dict__"):
            raise NotCopyableError
        else:
            kind = self._copy(type(value))
            if id(value) in self._copies:  # Its class's methods name it.
                return self._copies[id(value)]
            own = self._copies[id(value)] = _blank(kind)
            self._copies[id(vars(value))] = vars(own)
            _fill(vars(own), list(map(self._copy, contents_of(vars(value)))))
        return own


def _fill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, CellType):
        for item in contents:
            container.cell_contents = item
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _blank(kind: type) -> Any:
    """An instance with no attributes. None of the class's own code runs."""
    if any(vars(base).get("__slots__") or "__del__" in vars(base) for base in kind.__mro__):
        raise NotCopyableError
    base: Any = next(base for base in kind.__mro__ if base.__module__ in ("builtins", "types"))
    return base.__new__(kind)
