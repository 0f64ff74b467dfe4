"""A model's specializations, and which of them serves each kind of call. The least recently used gives way."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from compiler.engine.bucket_cache import MOST_ROUTES
from compiler.frontend.dynamo.capture import Forward
from compiler.frontend.families import Family
from compiler.frontend.key import family_key
from compiler.frontend.specialization import Specialization
from compiler.frontend.traced_call import TracedCall
from compiler.support.structure import flatten, floats_in, without_floats
from compiler.support.tensors import is_plain_tensor

_MOST_FAMILIES = 256


class Specializations:
    def __init__(self, most: int) -> None:
        self._most = most
        self.static: dict[Hashable, Specialization] = {}
        """Each for the calls with one key."""
        self.routes: dict[Hashable, Specialization] = {}
        """The keys that a general one is known to serve."""
        self._families: dict[Hashable, Family] = {}

    @property
    def all(self) -> list[Specialization]:
        """A copy, since another thread may add one."""
        return [
            *list(self.static.values()),
            *(each for family in list(self._families.values()) for each in family.general),
        ]

    def family_of(self, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool, trains: bool) -> Family:
        structure, tensors = flatten((args, kwargs))
        key = family_key(without_floats(structure), tensors, training), trains
        if key not in self._families and len(self._families) >= _MOST_FAMILIES:
            self._families = {name: family for name, family in list(self._families.items()) if family.general}
        return self._families.setdefault(key, Family())

    def observe(self, family: Family, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        structure, tensors = flatten((args, kwargs))
        if all(map(is_plain_tensor, tensors)):
            family.observe(key, tensors, floats_in(structure))

    def find_general(
        self,
        family: Family,
        forward: Forward,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: Sequence[Tensor],
        key: Hashable,
    ) -> Specialization | None:
        """One with graph breaks takes every call of its family, since each of its graphs has guards of its own."""
        for found in family.general:
            if not (found.sized and isinstance(found.run, TracedCall)) or found.run.serves(
                forward, args, kwargs, tensors, key
            ):
                self._route(key, found)
                return found
        return None

    def add(self, key: Hashable, found: Specialization, family: Family | None = None) -> None:
        """With a `family`, it is a general one."""
        if key not in self.static and len(every := self.all) >= self._most:
            self.drop(min(every, key=lambda each: each.last_used))
        if family is None:
            self.static[key] = found
        else:
            family.add(found, found.sized is not None and found.sized.is_partly_rigid)
            self._route(key, found)

    def drop(self, found: Specialization) -> None:
        for table in (self.static, self.routes):
            for key in [key for key, each in list(table.items()) if each is found]:
                table.pop(key, None)
        for family in list(self._families.values()):
            family.general = [each for each in family.general if each is not found]

    def _route(self, key: Hashable, found: Specialization) -> None:
        if len(self.routes) >= MOST_ROUTES:
            self.routes.clear()
        self.routes[key] = found
