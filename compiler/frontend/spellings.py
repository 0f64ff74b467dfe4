"""Calls that only pass their arguments in another way are made as the first of them was, and so share its plans.

A fixed order would do too, but a frozen graph's key follows the example's order, and configs are stored by that key.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from compiler.frontend.parameters import Parameters, parameters_of

_MAX_SPELLINGS = 1024
_Places = tuple[str | int, ...]
"""For each positional argument its name, if it could as well be a keyword, and else its position."""
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Spellings:
    def __init__(self) -> None:
        self._book = _Book(None, Parameters())

    def respell(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """The same `args` and `kwargs`, unless there is an earlier spelling that `forward` cannot tell from them."""
        spelling = (len(args), *kwargs)
        if spelling in self._book.kept:
            return args, kwargs
        if not (book := self._book).is_of(forward):
            book = self._book = _Book(getattr(forward, "__func__", forward), parameters_of(forward))
        if (move := book.moves.get(spelling) or book.enter(spelling)) is None:
            return args, kwargs
        given, places, keywords = move
        values: dict[Any, Any] = dict(zip(given, args, strict=True)) | kwargs
        return tuple([values[place] for place in places]), {name: values[name] for name in keywords}


class _Book:
    """The spellings of one function, as long as it is not patched."""

    def __init__(self, function: Any, parameters: Parameters) -> None:
        self._function, self._parameters = function, parameters
        self.kept: set[Hashable] = set()
        self.moves: dict[Hashable, tuple[_Places, _Places, tuple[str, ...]]] = {}
        self._first: dict[Hashable, tuple[_Places, tuple[str, ...]]] = {}

    def is_of(self, forward: Callable[..., Any]) -> bool:
        is_same = getattr(forward, "__func__", forward) is self._function
        return is_same and all(function.__code__ is code for function, code in self._parameters.codes)

    def enter(self, spelling: tuple[Any, ...]) -> tuple[_Places, _Places, tuple[str, ...]] | None:
        if len(self.kept) + len(self.moves) >= _MAX_SPELLINGS:
            return None
        count, keywords, known = spelling[0], spelling[1:], self._parameters
        names = {place: name for place, name in enumerate(known.positional) if name in known.movable}
        places = tuple(names.get(place, place) for place in range(count))
        ordered = () if known.unordered is None else tuple(name for name in keywords if name not in known.unordered)
        first = places, keywords
        if set(places).isdisjoint(keywords):  # Or else the call raises.
            first = self._first.setdefault((frozenset(places + keywords), ordered), first)
        if first == (places, keywords):
            self.kept.add(spelling)
            return None
        self.moves[spelling] = places, *first
        return self.moves[spelling]
