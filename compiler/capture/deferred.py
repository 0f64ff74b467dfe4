"""The calls of a training step that are made with its graph: `backward()`, clipping, the optimiser and their kin.

Dynamo leaves a `marker` in the graph for each. Here they are taken out again, and the loss becomes a last output.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, fx

from compiler.capture.fx_graphs import example_value

Kind = Literal[
    "zero_grad", "backward", "unscale_", "clip_norm", "clip_value", "step", "scaled_step", "update", "schedule"
]


@dataclass(frozen=True)
class Deferred:
    kind: Kind
    references: tuple[weakref.ref[Any], ...] = ()
    """To the object whose method it is, and to the optimiser that a `GradScaler` is given."""
    options: tuple[Any, ...] = ()
    """Its constant arguments."""
    places: tuple[int, ...] = ()
    """Among the graph's inputs: the parameters that it clips."""

    @property
    def owners(self) -> list[Any]:
        """Dynamo's guards see to it that they are alive."""
        return [each() for each in self.references]


@dataclass(frozen=True)
class DeferredCalls:
    before: tuple[Deferred, ...]
    """The `zero_grad()` calls that came first."""
    after: tuple[Deferred, ...]
    norms: dict[int, int]
    """By its place among the frame's results, the call in `after` that returns a norm."""
    spent: tuple[int, ...]
    """The graph's outputs that had a gradient, which `backward()` has used up."""

    @functools.cached_property
    def has_backward(self) -> bool:
        return any(each.kind == "backward" for each in self.after)


def marker(number: int, *tensors: Tensor) -> Tensor:
    """Only ever run on fake tensors, to give a norm its type."""
    return tensors[0].new_zeros((), dtype=functools.reduce(torch.promote_types, (each.dtype for each in tensors)))


def take_deferred(module: fx.GraphModule, known: Sequence[Deferred]) -> DeferredCalls | None:
    """Changes the graph. A marker's first argument is its place in `known`."""
    graph, calls, loss = module.graph, dict[fx.Node, Deferred](), None
    inputs = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
    for node in (each for each in graph.nodes if each.target is marker):
        number, *operands = node.args
        call = calls[node] = known[number]
        if call.kind == "backward":
            [loss] = operands
        else:
            calls[node] = replace(call, places=tuple(map(inputs.__getitem__, operands)))
    if not calls:
        return None
    first = next((place for place, each in enumerate(calls.values()) if each.kind != "zero_grad"), len(calls))
    results: Any = graph.output_node().args[0]
    norms = {place: list(calls).index(node) - first for place, node in enumerate(results) if node in calls}
    outputs = [node for node in results if node not in calls]
    spent = [place for place, node in enumerate(outputs) if loss and _history(example_value(node))]
    with graph.inserting_before(graph.output_node()):
        for place in spent:
            detached = graph.call_method("detach", (outputs[place],))
            detached.meta = outputs[place].meta | {"example_value": example_value(outputs[place]).detach()}
            outputs[place] = detached
    graph.output_node().args = ((*outputs, *filter(None, [loss])),)
    for node in calls:
        graph.erase_node(node)
    module.recompile()
    every = tuple(calls.values())
    return DeferredCalls(every[:first], every[first:], norms, tuple(spent))


def outlives(loss: Tensor, values: Iterable[Any]) -> bool:
    """Whether one of them could still have a backward pass of its own after the loss's, as a GAN's fakes have."""
    used = _nodes_from(loss.grad_fn)
    return any((node := _history(each)) and node not in used and used.isdisjoint(_nodes_from(node)) for each in values)


def _history(value: Any) -> Any:
    return value.grad_fn if isinstance(value, Tensor) else None


def _nodes_from(start: Any) -> set[Any]:
    """Autograd's, without those of the leaves."""
    found, waiting = set(), [start]
    while waiting:
        if (node := waiting.pop()) is not None and node.next_functions and node not in found:
            found.add(node)
            waiting += [each for each, _ in node.next_functions]
    return found
