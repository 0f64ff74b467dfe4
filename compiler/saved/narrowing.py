"""Gives a file's graphs the narrow layers of the compiled model, and drops the weights that only those read."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from compiler.engine.narrow_inputs import NarrowInputs
from compiler.engine.program import Program
from compiler.ir.graph import Graph
from compiler.narrow.formats import Format
from compiler.narrow.layers import find_layers
from compiler.narrow.weights import NarrowWeight
from compiler.saved.contents import Contents

Stored = tuple[Contents, list[Tensor]]
"""With a tensor for each of its graph's inputs."""


def formats_in_use(programs: Sequence[Program]) -> dict[int, Format]:
    """By a weight's address."""
    found = (program.narrow_inputs.by_address for program in programs if program.narrow_inputs)
    return {address: format for each in found for address, format in each.items()}


def narrowed(graphs: Sequence[Stored], formats: Mapping[int, Format], sizes_vary: bool) -> list[Stored]:
    """The graphs all take the same inputs. A range has no narrow activations, which have no padding rule."""
    if not formats:
        return list(graphs)
    first, tensors = graphs[0]
    by_place = {place: formats[at] for place in first.places("weight") if (at := tensors[place].data_ptr()) in formats}
    if sizes_vary:
        by_place = {place: Format(each.weights) for place, each in by_place.items()}
    layers = [find_layers(contents.graph, by_place) for contents, _ in graphs]
    projections = {each: by_place[each.place] for own in layers for layer in own for each in layer.projections}
    inputs = NarrowInputs(projections, tensors, NarrowWeight.of, "weight")
    rewritten = [inputs.rewrite(contents.graph) for contents, _ in graphs]
    names = [*first.inputs, *(f"{first.inputs[place]}.{part}" for place, part in inputs.parts)]
    read = {place for (contents, _), graph in zip(graphs, rewritten, strict=True) for place in _read(graph, contents)}
    count, weights = len(first.inputs), len(first.places("weight", "state"))
    kept = [place for place in range(weights) if place in read or place not in inputs.places]
    order = [*kept, *(place for place in range(count, len(names)) if place in read), *range(weights, count)]
    in_order = functools.partial(_in_order, order, names)
    return [
        (in_order(contents, graph), [[*own, *inputs.tensors][place] for place in order])
        for (contents, own), graph in zip(graphs, rewritten, strict=True)
    ]


def _read(graph: Graph, contents: Contents) -> set[int]:
    used = {*graph.outputs, *(operand for node in graph.nodes for operand in node.operands)}
    viewed = {each.source for each in contents.results if each.of_input}
    return {place for place, node in enumerate(graph.inputs) if node in used} | viewed


def _in_order(order: Sequence[int], names: Sequence[str | None], contents: Contents, graph: Graph) -> Contents:
    moved = {old: new for new, old in enumerate(order)}
    return replace(
        contents,
        graph=Graph([graph.inputs[place] for place in order], graph.nodes, graph.outputs),
        inputs=[names[place] for place in order],
        results=tuple(replace(each, source=moved[each.source]) if each.of_input else each for each in contents.results),
        mutations=tuple((moved[place], output) for place, output in contents.mutations),
    )
