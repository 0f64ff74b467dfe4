"""The description of a model that is saved for a range of sizes, to and from JSON. All that is read is validated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from compiler.capture.fx_import import Result
from compiler.ir.graph import TensorType
from compiler.ir.serialization import graph_from_json
from compiler.ir.sizes import SYMBOL, Point, Size, apply, symbol, symbols_in
from compiler.ir.symbols import Source, Symbols, Values
from compiler.saved.contents import Contents, reading
from compiler.saved.errors import require
from compiler.saved.expressions import Table, decode, read_table
from compiler.saved.graphs import is_count

MOST_BRANCHES = 16
_MOST_SYMBOLS, _MOST_CONDITIONS = 256, 4096
_SHARED = ("name", "inputs", "positional", "disable", "tuning", "saved_with")
"""The fields of `Contents` that are stored once for all branches."""

Shapes = tuple[tuple[int, ...], ...]
"""One for each of a call's tensors."""


@dataclass(frozen=True)
class Domain:
    """The calls for which a graph is the model's."""

    shapes: tuple[tuple[Any, ...], ...]
    """Those of the call's tensors, with `Size`s."""
    sources: tuple[tuple[int, int], ...]
    """For each symbol, the tensor and the dimension whose size it is."""
    conditions: tuple[Any, ...]

    def values_of(self, shapes: Shapes) -> Values:
        return tuple([shapes[position][dim] for position, dim in self.sources])

    def unmet(self, shapes: Shapes) -> list[Any]:
        """The conditions that a call fails. Their symbols number the sizes of all its tensors, in order."""
        point = Point([size for shape in shapes for size in shape])
        return [each for each in self._over_all_sizes if not point.satisfies([each])]

    @cached_property
    def _over_all_sizes(self) -> list[Any]:
        places = [(position, dim) for position, shape in enumerate(self.shapes) for dim in range(len(shape))]

        def renumbered(size: Any) -> Any:
            if type(size) is not Size:
                return size
            if size.op == SYMBOL:
                return symbol(places.index(self.sources[size.args[0]]))
            return Size(size.op, tuple(map(renumbered, size.args)))

        pairs = [(symbol(number), renumbered(self.shapes[at][dim])) for number, (at, dim) in enumerate(places)]
        return [*(apply("eq", *pair) for pair in pairs if pair[0] != pair[1]), *map(renumbered, self.conditions)]


class Branch:
    """One way through the model's Python: a graph with symbolic sizes, and the calls that it serves."""

    def __init__(self, data: dict[str, Any], device_type: str | None = None) -> None:
        """With a `device_type`, it is moved there."""
        self._data, self._device_type = data, device_type
        sources, conditions = tuple(map(tuple, data["symbols"])), data["conditions"]
        require(len(sources) <= _MOST_SYMBOLS and len(conditions) <= _MOST_CONDITIONS, "it has too many sizes")
        self._sizes = read_table(data["sizes"], len(sources))
        self.traced: Values = tuple(data["traced"])
        """The symbols' values in the largest call that it is known to serve."""
        require(len(self.traced) == len(sources) and all(map(is_count, self.traced)), "a size has no value")
        symbolic = self._with_sizes(self._as_saved(self.traced))
        self.contents = symbolic.moved(device_type) if device_type else symbolic
        inputs, arguments = self.contents.graph.inputs, symbolic.places("argument")
        stored = [node.type for place, node in enumerate(inputs) if place not in arguments]
        require(not symbols_in([(each.shape, each.strides) for each in stored]), "a stored tensor has no fixed size")
        shapes = tuple(inputs[place].shape for place in arguments)
        traced = Point(self.traced)(shapes)
        for value, (position, dim) in zip(self.traced, sources, strict=True):  # An op may have fixed or renamed one.
            is_source = is_count(position) and is_count(dim) and traced[position][dim] == value
            require(is_source, "a size has no source")
        self.domain = Domain(shapes, sources, tuple(decode(conditions, self._sizes.__getitem__)))
        require(all(type(each) is Size for each in self.domain.conditions), "a condition is malformed")
        require(all(map(Point(self.traced), self.domain.conditions)), "a graph fails its own conditions")
        self.symbols = Symbols(
            tuple(Source("size", arguments[position], dim) for position, dim in sources),
            tuple(node.type for node in inputs[: len(inputs) - len(symbolic.places("constant"))]),
        )

    def at(self, values: Values) -> Contents:
        """For exactly these sizes, and validated for them."""
        contents = self._as_saved(values)
        return contents.moved(self._device_type) if self._device_type else contents

    def moved(self, device_type: str) -> Branch:
        return Branch(self._data, device_type)

    def _as_saved(self, values: Values) -> Contents:
        point = Point(values)
        with reading():
            static = {
                name: decode(self._data[name], lambda row: point(self._sizes[row])) for name in ("graph", "results")
            }
        return Contents.from_json(self._data | static)

    def _with_sizes(self, checked: Contents) -> Contents:
        graph = graph_from_json(decode(self._data["graph"], self._sizes.__getitem__))
        for node, twin in zip(graph.nodes, checked.graph.nodes, strict=True):  # It has this torch's order and defaults.
            node.args = twin.args | node.args
        views = [view for _, _, view in decode(self._data["results"], self._sizes.__getitem__)]
        results: list[Result] = [
            replace(each, view=view and (tuple(view[0]), tuple(view[1]), view[2]))
            for each, view in zip(checked.results, views, strict=True)
        ]
        return replace(checked, graph=graph, results=tuple(results))


@dataclass(frozen=True)
class Range:
    largest: Shapes
    branches: list[Branch]
    """A call takes the first whose domain holds it. All have the same inputs, but for the arguments' sizes."""

    @staticmethod
    def from_json(data: Any) -> Range:
        with reading():
            require(0 < len(data["branches"]) <= MOST_BRANCHES, "it has too many graphs, or none")
            shared = {name: data.get(name) for name in _SHARED}
            found = Range(tuple(map(tuple, data["largest"])), [Branch(each | shared) for each in data["branches"]])
            require(all(is_count(size) for shape in found.largest for size in shape), "its range is malformed")
            for branch in found.branches:
                require(_inputs_of(branch) == _inputs_of(found.branches[0]), "its graphs take different inputs")
                shapes = Point(branch.traced)(branch.domain.shapes)
                require(all(map(is_within, shapes, found.largest)), "a graph lies outside its range")
                require(list(map(len, shapes)) == list(map(len, found.largest)), "its range is malformed")
        return found

    def moved(self, device_type: str) -> Range:
        return replace(self, branches=[each.moved(device_type) for each in self.branches])

    @cached_property
    def least(self) -> Shapes:
        """1 for each size that is not the same in all calls."""
        return tuple(
            tuple(
                size if all(each.domain.shapes[position][dim] == size for each in self.branches) else 1
                for dim, size in enumerate(shape)
            )
            for position, shape in enumerate(self.largest)
        )


def range_to_json(largest: Shapes, branches: Sequence[tuple[Contents, Domain, Values]]) -> dict[str, Any]:
    """Each branch is its contents with `Size`s, its domain and the values that it was traced with."""
    stored = []
    for contents, domain, traced in branches:
        table, data = Table(), contents.to_json()
        own = {name: value for name, value in data.items() if name not in _SHARED}
        own |= table.encode({"graph": data["graph"], "results": data["results"], "conditions": domain.conditions})
        stored.append(own | {"symbols": domain.sources, "sizes": table.rows, "traced": traced})
    return {name: data[name] for name in _SHARED} | {"largest": largest, "branches": stored}


def is_within(shape: Sequence[int], largest: Sequence[int]) -> bool:
    return all(min(most, 1) <= size <= most for size, most in zip(shape, largest, strict=True))


def _inputs_of(branch: Branch) -> list[tuple[str, TensorType]]:
    inputs = [(node.args["role"], node.type) for node in branch.contents.graph.inputs]
    return [(role, replace(each, shape=(), strides=()) if role == "argument" else each) for role, each in inputs]
