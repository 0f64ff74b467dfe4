"""Traces a call with symbolic sizes, and finds the other calls for which that graph is the model's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from compiler.capture.fx_graphs import copied, example_value, output_values, without_grad_switches
from compiler.capture.symbolic import lower_symbolic, with_boxes
from compiler.capture.symbols_private import Translator, guarded_conditions
from compiler.frontend.dynamo.capture import Forward, Peek
from compiler.frontend.dynamo.varying import Varying
from compiler.frontend.reachable import Reachable
from compiler.frontend.shortcut import Wiring
from compiler.ir.graph import Graph, TensorType
from compiler.ir.layout import memory_order
from compiler.ir.sizes import Size, symbol
from compiler.ir.symbols import Source, Symbols, box
from compiler.saved.errors import require
from compiler.saved.ranges import Domain
from compiler.saved.tracing import TracedModel, WholeCall, dense, in_file_order, trace_whole
from compiler.support.errors import UnsupportedGraphError
from compiler.support.structure import flatten

_RETURNS_SIZE = "it returns a Python number that depends on its arguments' sizes, which a file for a range cannot do"


class ReturnsSizeError(Exception):
    def __str__(self) -> str:
        return _RETURNS_SIZE


@dataclass(frozen=True)
class TracedBranch:
    model: TracedModel
    """Its `captured` has `Size`s."""
    domain: Domain
    whole: WholeCall

    def on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TracedModel:
        """For another call in its domain. Dynamo's own guards must agree that it is."""
        forward, given = self.whole.call[0], flatten((args, kwargs))[1]
        peek = self.whole.capture.match(forward, args, kwargs)
        shapes = ", ".join(str(list(each.shape)) for each in given)
        require(peek is not None, f"it depends on its sizes in a way that a file cannot hold, as for {shapes}")
        assert peek is not None
        if flatten(peek.result)[0] != flatten(self.whole.peek.result)[0]:
            raise ReturnsSizeError
        arguments = {place for place, _ in self.whole.wiring.arguments}
        wiring = Wiring.of(peek, arguments, given, Reachable(forward, args, kwargs).objects)
        return replace(self.model, peek=_boxed(peek), call=(forward, args, kwargs), given=given, wiring=wiring)


def trace_branch(
    forward: Forward,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dims: Mapping[int, frozenset[int]],
    is_oblivious: bool,
    is_promised: bool,
) -> TracedBranch:
    """`dims` are symbolic, by a tensor's position, unless they are 1. Only an oblivious trace serves 1 too."""
    varying = Varying(dims=dims, is_broad=is_oblivious, is_promised=is_promised)
    whole = trace_whole(forward, args, kwargs, varying)
    if varying.is_partly_fixed:
        raise UnsupportedGraphError("a size is too slow to trace with")
    assert whole.trace.graph is not None
    translate, peek = Translator(), _boxed(whole.peek)
    graph = without_grad_switches(with_boxes(whole.trace.graph))
    sources, types = _argument_types(whole, dims, translate)
    if not all(isinstance(each, Tensor) for each in output_values(graph)):
        raise ReturnsSizeError

    # The graph gets every argument as an input, since the model may only branch on the sizes of some.
    places, count = {position: place for place, position in whole.wiring.arguments}, len(peek.tensors)
    absent = [position for position in range(len(types)) if position not in places]
    places |= {position: place for place, position in enumerate(absent, count)}
    tensors = [*map(dense, peek.tensors), *(whole.given[position] for position in absent)]
    inputs: list[Any] = list(map(TensorType.of, tensors))
    for position, place in places.items():
        inputs[place] = types[position]
    for place, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        if not isinstance(example_value(node), Tensor):
            inputs[place] = translate(example_value(node))
    symbols = Symbols(tuple(Source("size", places[position], dim) for position, dim in sources), tuple(inputs))
    weights = [place for place in range(count) if place not in places.values()]
    lowered = lower_symbolic(_with_more_inputs(graph, len(absent)), symbols, tensors, weights)

    order = [*whole.order[: len(whole.order) - len(types)], *(places[position] for position in range(len(types)))]
    captured, held = in_file_order(lowered.captured, order, peek, whole.wiring, len(types))
    boxes = {lowered.captured.graph.inputs[place] for place in symbols.boxes}
    kept = [node for node in captured.graph.inputs if node not in boxes]
    captured = replace(captured, graph=Graph(kept, captured.graph.nodes, captured.graph.outputs))
    guarded = guarded_conditions(next(iter(whole.fakes.values())), translate) if whole.fakes else []
    conditions = tuple(each for each in dict.fromkeys([*guarded, *lowered.conditions]) if each is not True)
    model = TracedModel(
        graph, peek, whole.call, captured, held, whole.given, lowered.mutated, whole.wiring, whole.unread()
    )
    shapes = tuple(node.shape for node in kept if node.args["role"] == "argument")
    return TracedBranch(model, Domain(shapes, tuple(sources), conditions), whole)


def _argument_types(
    whole: WholeCall, dims: Mapping[int, frozenset[int]], translate: Translator
) -> tuple[list[tuple[int, int]], list[TensorType]]:
    """With each symbol's source. A tensor that the model never looks at gets symbols of its own."""
    fakes = sorted(whole.fakes.items())
    sources = [(at, dim) for at, fake in fakes for dim, size in enumerate(fake.shape) if translate.adopt(size)]
    types = []
    for position, tensor in enumerate(whole.given):
        if (fake := whole.fakes.get(position)) is not None:
            shape, strides = translate(fake.shape), translate(fake.stride())
        else:
            sizes: list[int | Size] = list(tensor.shape)
            for dim in sorted(dims.get(position, ())) if tensor.numel() else ():
                sizes[dim] = symbol(len(sources))
                sources.append((position, dim))
            shape, strides = tuple(sizes), _packed(sizes, tensor.stride()) if tensor.numel() else tensor.stride()
        types.append(replace(TensorType.of(tensor), shape=shape, strides=strides))
    return sources, types


def _packed(shape: Sequence[Any], like: Sequence[int]) -> tuple[Any, ...]:
    strides, step = list[Any](like), 1
    for dim in reversed(memory_order(like)):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def _boxed(peek: Peek[Any]) -> Peek[Any]:
    return replace(peek, tensors=[each if isinstance(each, torch.Tensor) else box(each) for each in peek.tensors])


def _with_more_inputs(module: fx.GraphModule, count: int) -> fx.GraphModule:
    module = copied(module)
    with module.graph.inserting_before(next(node for node in module.graph.nodes if node.op != "placeholder")):
        for number in range(count):
            module.graph.placeholder(f"unread_argument_{number}")
    module.recompile()
    return module
