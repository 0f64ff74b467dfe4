"""A graph that Dynamo traced with symbolic sizes, as one of ours with a `Size` wherever a number varies.

Everything else takes a graph's inputs to be tensors. So a number that is an input comes in a *box*: a CPU tensor with
no dimensions, as Dynamo passes floats.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from compiler.capture.aten_tracing import lower, lower_with_backward
from compiler.capture.fx_graphs import copied, example_value, without_grad_switches
from compiler.capture.fx_import import Captured, import_fx
from compiler.capture.joint import TrainingGraph, import_joint
from compiler.capture.shape_env_private import Environment, size_oblivious
from compiler.capture.symbols_private import SYMBOLIC, Translator, guarded_conditions, hint_of
from compiler.capture.tracing_private import SymbolicInputs
from compiler.ir.graph import TensorType
from compiler.ir.sizes import Size, apply
from compiler.ir.symbols import Source, Symbols
from compiler.support.errors import UnsupportedGraphError


@dataclass(frozen=True)
class SymbolicGraph:
    captured: Captured
    conditions: tuple[Size, ...]
    """It is the model's graph only for sizes that satisfy these."""
    mutated: list[int]
    call: Any
    """Takes the inputs and what runs in the graph's place. It restores what aliased what."""
    training: TrainingGraph | None = None
    """If it has a backward pass. Autograd's op then stands for `call`."""


def is_symbolic(graph: fx.GraphModule) -> bool:
    placeholders = graph.graph.find_nodes(op="placeholder")
    return any(isinstance(example_value(node), SYMBOLIC) or _boxed_float(node) for node in placeholders)


def symbols_of(graph: fx.GraphModule, translate: Translator) -> Symbols:
    """Tensors' sizes come first, so a symbol is read from a box only if no tensor has it."""
    placeholders, sources = graph.graph.find_nodes(op="placeholder"), []
    values = [example_value(_boxed_float(node) or node) for node in placeholders]
    for kind, read in (("size", Tensor.size), ("stride", Tensor.stride)):
        for place, value in enumerate(values):
            numbers = read(value) if isinstance(value, Tensor) else ()  # type: ignore[operator]
            sources += [Source(kind, place, dim) for dim, number in enumerate(numbers) if translate.adopt(number)]
    sources += [Source("box", place) for place, value in enumerate(values) if translate.adopt(value)]
    types = [
        TensorType(translate(each.shape), translate(each.stride()), each.dtype, each.device.type)
        if isinstance(each, Tensor)
        else translate(each)
        for each in values
    ]
    return Symbols(tuple(sources), tuple(types))


def guards_of(graph: fx.GraphModule, translate: Translator) -> list[Any] | None:
    """What Dynamo assumed of the symbols. None if that takes more than those of the graph's inputs."""
    values = map(example_value, graph.graph.find_nodes(op="placeholder"))
    fake = next((each for each in values if hasattr(each, "fake_mode")), None)
    try:
        return None if fake is None else guarded_conditions(fake, translate)
    except UnsupportedGraphError:
        return None


def with_boxes(module: fx.GraphModule) -> fx.GraphModule:
    """The graph that takes every number in a box."""
    module = copied(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    for node in placeholders:
        if isinstance(example_value(node), SYMBOLIC):
            with module.graph.inserting_after(placeholders[-1]):
                item = module.graph.call_method("item", (node,))
            item.meta, node.type = node.meta, None
            node.replace_all_uses_with(item, lambda user, item=item: user is not item)  # type: ignore[misc]
    module.recompile()
    return module


def lower_symbolic(
    graph: fx.GraphModule, symbols: Symbols, tensors: Sequence[Tensor], weights: Collection[int]
) -> SymbolicGraph:
    """For inference. `graph` takes boxes, as `tensors` has them."""
    environment = Environment(symbols.read(tensors))
    inputs = SymbolicInputs(symbols.types, environment)
    with torch.inference_mode(False), torch.no_grad():
        lowered = lower(_without_boxes(without_grad_switches(graph), symbols), tensors, inputs)
    captured = import_fx(lowered.graph, weights, environment.translate)
    conditions = *environment.conditions(), *_squeezed_are_not_1(captured)
    return SymbolicGraph(captured, conditions, lowered.mutated, lowered.call)


def lower_symbolic_with_backward(
    graph: fx.GraphModule, symbols: Symbols, tensors: Sequence[Tensor], weights: Collection[int]
) -> SymbolicGraph | None:
    """None if no gradient flows through the graph."""
    environment = Environment(symbols.read(tensors))
    joint = lower_with_backward(_without_boxes(graph, symbols), tensors, SymbolicInputs(symbols.types, environment))
    if joint is None:
        return None
    with size_oblivious():
        training = import_joint(joint, weights, tensors, environment.translate)
    conditions = *environment.conditions(), *_squeezed_are_not_1(training.captured)
    return SymbolicGraph(training.captured, conditions, joint.mutated, None, training)


def _without_boxes(module: fx.GraphModule, symbols: Symbols) -> fx.GraphModule:
    module = copied(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    for place in symbols.boxes:
        # An op may have fixed the number since Dynamo made it an input.
        number = placeholders[place] if type(symbols.types[place]) is Size else symbols.types[place]
        for item in list(placeholders[place].users):
            for user in list(item.users):
                user.args, user.kwargs = fx.node.map_arg((user.args, user.kwargs), _replacing(item, number))
            module.graph.erase_node(item)
    module.recompile()
    return module


def _replacing(old: fx.Node, new: Any) -> Callable[[fx.Node], Any]:
    return lambda node: new if node is old else node


def _boxed_float(placeholder: fx.Node) -> fx.Node | None:
    """The node that takes the float out, if this is one of Dynamo's boxes."""
    items = [user for user in placeholder.users if user.op == "call_method" and user.target == "item"]
    is_box = items and type(hint_of(example_value(items[0]))) is float  # What is taken from data has no hint.
    return items[0] if is_box and len(items) == len(placeholder.users) else None


def _squeezed_are_not_1(captured: Captured) -> list[Size]:
    """Torch takes that for granted without a guard."""
    conditions = []
    for node in captured.graph.nodes:
        if node.op.startswith("aten.squeeze") and node.source.shape:
            dims = node.args.get("dim", range(len(node.source.shape)))
            sizes: list[Any] = [node.source.shape[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
            conditions += [apply("ne", size, 1) for size in sizes if size in node.shape and type(size) is Size]
    return conditions
