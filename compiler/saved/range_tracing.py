"""Looks for the ways that a model takes within a range of sizes, and traces each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiler.capture.places import definition_of
from compiler.frontend.dynamo.capture import Forward
from compiler.frontend.example import Example
from compiler.ir.graph import Graph, Node, input_node
from compiler.ir.layout import dense_strides, memory_order, resized
from compiler.ir.sizes import SYMBOL, Point, Size
from compiler.saved.branch_tracing import ReturnsSizeError, TracedBranch, trace_branch
from compiler.saved.errors import InvalidError
from compiler.saved.ranges import MOST_BRANCHES, Domain, Shapes, is_within
from compiler.saved.tracing import NotWholeError, dense, refuse
from compiler.support.errors import UnsupportedGraphError
from compiler.support.structure import NotRebuildableError, builder, flatten

_MOST_TRACES, _MOST_PROBES = 2 * MOST_BRANCHES, 4096
_FEW_AXES, _MOST_AXES = 3, 6

_Place = tuple[int, int]
"""A tensor's position in the call, and one of its dimensions."""


class RangeTracer:
    """Making one traces the model. May raise a `ReturnsSizeError`, and whatever refuses a model of one size."""

    def __init__(self, forward: Forward, example: Example, largest: Example) -> None:
        structure, tensors = flatten((largest.args, largest.kwargs))
        try:
            self._build = builder(structure)
        except NotRebuildableError as error:
            raise InvalidError(f"it takes or returns {error}") from error
        self._forward, self._tensors = forward, list(map(dense, tensors))
        self.largest, self._example = shapes_of(tensors), shapes_of(flatten((example.args, example.kwargs))[1])
        self._places = [(position, dim) for position, shape in enumerate(self.largest) for dim in range(len(shape))]
        self._differing = [(at, dim) for at, dim in self._places if self._example[at][dim] != self.largest[at][dim]]
        self._attempts = [(self._places, True), (self._places, False), (self._differing, False), ([], False)]
        """Ever fewer dimensions to make symbolic, and whether to trace without asking if they are 1."""
        try:
            self.branches = [self._trace(self.largest, is_first=True)]
        except NotWholeError as error:
            refuse(forward, largest.args, largest.kwargs, error.breaks, definition_of(forward))
        self.left_out: list[Shapes] = []
        """Calls within the range that no branch serves, though the model may take them."""
        self._probes = list(dict.fromkeys([self._example, *self._probes_around(self.branches[0].domain)]))
        self._explore()
        self.branches = _with_same_inputs(self.branches)

    def call_with(self, shapes: Shapes) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The largest call, cut to these shapes."""
        pieces = []
        for tensor, shape in zip(self._tensors, shapes, strict=True):
            piece = tensor.new_empty_strided(shape, dense_strides(shape, memory_order(tensor.stride())))
            pieces.append(piece.copy_(tensor[tuple(map(slice, shape))]))
        return self._build(pieces)

    def probes_of(self, branch: TracedBranch, count: int) -> list[Shapes]:
        """Some of the calls that it serves, from the largest to the smallest."""
        served = sorted((each for each in self._probes if not branch.domain.unmet(each)), key=_volume, reverse=True)
        return list(dict.fromkeys([*served[:: max(len(served) // count, 1)], *served[-1:]]))

    def _trace(self, shapes: Shapes, is_first: bool = False) -> TracedBranch:
        *general, last = self._attempts
        for number, (places, is_oblivious) in enumerate(general):
            try:
                found = self._trace_with(shapes, places, is_oblivious)
            except (ReturnsSizeError, UnsupportedGraphError) as error:
                if isinstance(error, ReturnsSizeError) and places is self._differing:
                    raise
                continue
            if found.domain.sources or not is_first:  # If not, Dynamo has failed with these symbols.
                del self._attempts[: number if is_first else 0]
                return found
        return self._trace_with(shapes, *last)

    def _trace_with(self, shapes: Shapes, places: Sequence[_Place], is_oblivious: bool) -> TracedBranch:
        is_promised = set(places) <= set(self._differing)
        places = [
            (at, dim) for at, dim in places if self.largest[at][dim] > 1 and (shapes[at][dim] > 1 or not is_oblivious)
        ]
        dims = {at: frozenset(dim for other, dim in places if other == at) for at, _ in places}
        return trace_branch(self._forward, *self.call_with(shapes), dims, is_oblivious, is_promised)

    def _explore(self) -> None:
        refused: set[frozenset[Any]] = set()
        """Calls that fail the same conditions as one that the model refuses are taken to be refused too."""
        traces = 1
        for shapes in self._probes:
            if not all(unmet := [each.domain.unmet(shapes) for each in self.branches]):
                continue
            if (kind := frozenset(unmet[0])) in refused:
                continue
            if len(self.branches) == MOST_BRANCHES or traces == _MOST_TRACES:
                self.left_out.append(shapes)
                return
            traces += 1
            try:
                found = self._trace(shapes)
            except (NotWholeError, InvalidError, UnsupportedGraphError) as error:
                refused.add(kind)
                if not (isinstance(error, NotWholeError) and error.is_models_error):
                    self.left_out.append(shapes)
                continue
            if len(found.domain.sources) > max(len(each.domain.sources) for each in self.branches):
                self._probes += self._probes_around(found.domain)  # The loop goes on to these.
            self.branches.append(found)

    def _probes_around(self, domain: Domain) -> Iterator[Shapes]:
        """At first, sizes of different tensors vary together if they do from the example to the largest call."""
        fixed = [(at, dim) for at, dim in self._differing if type(domain.shapes[at][dim]) is int]
        free = [*domain.sources, *fixed]
        groups: dict[tuple[int, ...], list[_Place]] = {}
        for at, dim in sorted(free, key=lambda place: place not in self._differing):
            spans = list(zip(self._example[at], self.largest[at], strict=True))
            groups.setdefault((*spans[dim], spans[:dim].count(spans[dim])), []).append((at, dim))
        together, apart = list(groups.values())[:_MOST_AXES], [[place] for place in free[:_MOST_AXES]]
        batches = [group for group in together if all(dim == 0 and len(self.largest[at]) > 1 for at, dim in group)]
        others = [axis for axis in apart if not any(axis[0] in group for group in batches)]
        # Each set of sizes that are 1 costs a trace, and a batch of one hardly comes with a mask for more.
        few = [*batches, *others] if len(batches) + len(others) <= _FEW_AXES else together
        for axes, least in ((together, 1), (few, 1), (apart, 2)):
            tops = [self.largest[at][dim] for (at, dim), *_ in axes]
            are_pixels = [dim > 0 and len(self.largest[at]) > 3 for (at, dim), *_ in axes]
            for sizes in _grid(least, tops, are_pixels, domain.conditions):
                chosen = {place: size for axis, size in zip(axes, sizes, strict=True) for place in axis}
                point = Point([chosen.get((at, dim), self.largest[at][dim]) for at, dim in domain.sources])
                try:
                    shapes = tuple(
                        tuple(chosen.get((at, dim), point(size)) for dim, size in enumerate(shape))
                        for at, shape in enumerate(domain.shapes)
                    )
                except (ArithmeticError, ValueError):
                    continue
                if all(map(is_within, shapes, self.largest)):
                    yield shapes
        for at, dim in self._places:  # A size may be tied to another only because Python compared them.
            if type(domain.shapes[at][dim]) is Size and (at, dim) not in free and self.largest[at][dim] > 2:
                shape = resized(self.largest[at], dim, self.largest[at][dim] - 1)
                yield (*self.largest[:at], tuple(shape), *self.largest[at + 1 :])


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    return tuple(tuple(each.shape) for each in tensors)


def _volume(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _grid(
    least: int, tops: Sequence[int], are_pixels: Sequence[bool], conditions: Sequence[Any]
) -> list[tuple[int, ...]]:
    """Every size, or if those are too many the telling ones. Large ones come first, as does 1, except in an image."""
    most = max(int(_MOST_PROBES ** (1 / max(len(tops), 1))), 2)
    near = [each + gap for each in sorted(set(_integers_in(conditions))) for gap in (0, -1, 1)]
    axes = []
    for top in tops:
        octaves = [top >> shift for shift in range(top.bit_length())]
        sizes = range(min(least, top), top + 1)
        wanted = sizes if math.prod(tops) <= _MOST_PROBES else [top, 1, top - 1, *near, *octaves, *sizes[::-1][:most]]
        axes.append([size for size in dict.fromkeys(wanted) if size in sizes][: None if wanted is sizes else most])

    def rank(sizes: tuple[int, ...]) -> tuple[float, int]:
        rows = zip(sizes, tops, are_pixels, strict=True)
        return -math.prod(size / top for size, top, is_pixels in rows if size > 1 or is_pixels), sizes.count(1)

    return sorted(itertools.product(*axes), key=rank)


def _integers_in(sizes: Sequence[Any]) -> Iterator[int]:
    for size in sizes:
        if type(size) is int:
            yield size
        elif type(size) is Size and size.op != SYMBOL:
            yield from _integers_in(size.args)


def _with_same_inputs(branches: Sequence[TracedBranch]) -> list[TracedBranch]:
    """Each graph takes all that any of them reads, so that they share stored and folded weights by position."""
    weights: dict[int, tuple[Tensor, Node]] = {}
    constants: list[tuple[Tensor, Node]] = []
    constant_places: dict[Node, int] = {}
    for model in (each.model for each in branches):
        inputs, used = model.captured.graph.inputs, set[int]()
        for tensor, node in zip(model.weights, inputs, strict=False):
            if id(tensor) not in weights or node.args["role"] == "state":  # What one graph writes, none may fold.
                weights[id(tensor)] = tensor, node
        for tensor, node in zip(model.captured.constants, inputs[len(model.weights) + len(model.given) :], strict=True):
            twins = (
                place
                for place, (other, twin) in enumerate(constants)
                if place not in used and twin.type == node.type and torch.equal(_bits(other), _bits(tensor))
            )
            constant_places[node] = next(twins, len(constants))
            used.add(constant_places[node])
            constants += [(tensor, node)] * (constant_places[node] == len(constants))

    def widened(branch: TracedBranch) -> TracedBranch:
        model, captured = branch.model, branch.model.captured
        old, first = captured.graph.inputs, len(model.weights)
        own = dict(zip(map(id, model.weights), old, strict=False))
        own_constants = {constant_places[node]: node for node in old[first + len(model.given) :]}
        inputs = [
            *(own.get(key) or input_node(node.type) for key, (_, node) in weights.items()),
            *old[first : first + len(model.given)],
            *(own_constants.get(at) or input_node(node.type, "constant") for at, (_, node) in enumerate(constants)),
        ]
        for node, (_, twin) in zip(inputs, weights.values(), strict=False):
            node.args["role"] = twin.args["role"]
        moved = [inputs.index(node) for node in old]
        captured = replace(
            captured,
            graph=Graph(inputs, captured.graph.nodes, captured.graph.outputs),
            constants=tuple(tensor for tensor, _ in constants),
            results=tuple(
                replace(each, source=moved[each.source]) if each.of_input else each for each in captured.results
            ),
            mutations=tuple((moved[place], output) for place, output in captured.mutations),
        )
        return replace(branch, model=replace(model, captured=captured, weights=[each for each, _ in weights.values()]))

    return list(map(widened, branches))


def _bits(tensor: Tensor) -> Tensor:
    """By which -0.0 differs from 0.0, and NaN equals itself."""
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
