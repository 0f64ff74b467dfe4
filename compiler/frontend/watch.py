"""Tells in a few microseconds that a frozen model is as it was."""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import weakref
from collections.abc import Collection
from types import CellType
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from compiler.frontend.dynamo.dicts_private import guard_dicts
from compiler.frontend.reachable import Reachable, contents_of
from compiler.frontend.uses import Uses
from compiler.support.optimizers_private import watch_steps
from compiler.support.tensors import inner_tensors, is_plain_tensor
from compiler.support.torch_private import dict_version, hook_registries, version_of

_MAX_COMPARED = 64  # Of a longer list, only the length is.
_address = Tensor.data_ptr


class Watch:
    """Sees all that torch can: new values, tensors, attributes, hooks and globals. It lasts until the first change."""

    def __init__(self, objects: Objects, weights: Collection[Tensor], written: Collection[Tensor], uses: Uses) -> None:
        """`written` are the tensors that each call changes itself."""
        self.objects, self._uses, self._count = objects, uses, uses.count
        own = {each.untyped_storage().data_ptr() for each in written}

        def is_versioned(tensor: Tensor) -> bool:
            return not tensor.is_inference() and tensor.untyped_storage().data_ptr() not in own

        self._tensors = list(filter(is_plain_tensor, objects.tensors))
        self._versioned, self._ids = list(filter(is_versioned, self._tensors)), set(map(id, self._tensors))
        # A write to a subclass leaves the versions of its parts as they were.
        self._versioned += [each for each in objects.tensors if inner_tensors(each) and not each.is_inference()]
        self._addresses, self._versions = list(map(_address, self._tensors)), list(map(version_of, self._versioned))
        others = [each for each in weights if id(each) not in self._ids and is_versioned(each)]
        self._others = [(weakref.ref(each), version_of(each), _address(each)) for each in others]
        """Weights that the walk did not reach, and that may be another model's to free."""
        self._ids.update(map(id, others))
        _watches().add(self)

    @property
    def may_hold(self) -> bool:
        """The one test that costs nothing."""
        return self._count == self._uses.count

    def holds(self) -> bool:
        return (
            self._count == self._uses.count
            and self._versions == list(map(version_of, self._versioned))
            and self._addresses == list(map(_address, self._tensors))
            and self.objects.are_unchanged()
            and not (self._others and any(map(_has_changed, self._others)))
        )


class Objects:
    """The Python objects that a model reaches, as they are now."""

    def __init__(self, reachable: Reachable) -> None:
        self.tensors = reachable.tensors
        self._hooks = [each for module in reachable.modules for each in hook_registries(module) if not each]
        self._hooks_made = RemovableHandle.next_id
        skipped = set(map(id, self._hooks))
        containers = [each for each in reachable.containers if id(each) not in skipped]
        self._cells = [each for each in containers if isinstance(each, CellType) and contents_of(each)]
        sized = [each for each in containers if not isinstance(each, CellType)]
        self._empty = [each for each in sized if not each]
        self._dicts = [each for each in sized if each and isinstance(each, dict)]
        self._dicts += [gc.get_referents(vars(kind))[0] for kind in reachable.classes]
        self._lists = [each for each in sized if each and not isinstance(each, dict)]
        self._short_lists = [each for each in self._lists if len(each) <= _MAX_COMPARED]
        self._scopes = [scope for scope, _ in reachable.globals]
        self._names = [name for _, name in reachable.globals]
        self._versions, self._lengths = list(map(dict_version, self._dicts)), list(map(len, self._lists))
        self._are_untouched = guard_dicts(self._dicts)
        self._entries, self._items = list(map(contents_of, self._dicts)), self._present_items()

    def are_unchanged(self) -> bool:
        if self._hooks_made != RemovableHandle.next_id:  # Some hook has been registered, somewhere.
            if any(self._hooks):
                return False
            self._hooks_made = RemovableHandle.next_id
        if not self._are_untouched() and (versions := list(map(dict_version, self._dicts))) != self._versions:
            rows = zip(self._dicts, self._entries, versions, self._versions, strict=True)
            if not all(new == old or _are_same(contents_of(each), entries) for each, entries, new, old in rows):
                return False
            self._versions = versions  # A flag was set and reset.
        if any(self._empty) or self._lengths != list(map(len, self._lists)):
            return False
        return _are_same(self._present_items(), self._items)

    def _present_items(self) -> list[Any]:
        items = [*itertools.chain.from_iterable(self._short_lists), *map(dict.get, self._scopes, self._names)]
        return items + gc.get_referents(*self._cells)


def _has_changed(watched: tuple[weakref.ref[Tensor], int, int]) -> bool:
    return (tensor := watched[0]()) is None or (version_of(tensor), _address(tensor)) != watched[1:]


def _are_same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


@functools.cache
def _watches() -> weakref.WeakSet[Watch]:
    """A fused optimiser's step leaves its parameters' versions as they were, so it is told apart by a hook."""
    watches = weakref.WeakSet[Watch]()

    def after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
        for watch in list(watches):
            stepped = (id(each) for group in optimizer.param_groups for each in group["params"])
            if watch._count >= 0 and not watch._ids.isdisjoint(stepped):
                watch._count = -1

    watch_steps(after_step)
    return watches
