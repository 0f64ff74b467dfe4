"""Tensor subclasses, such as quantized weights, as the plain tensors that they are made of.

The graph takes those, and puts each subclass together again before its first op. So tracing it yields the subclass's
own ops on plain tensors, and no later stage meets one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from compiler.capture.fx_graphs import example_value, output_values
from compiler.support.tensors import inner_tensors
from compiler.support.torch_private import version_of

Run = Callable[..., Sequence[Any]]


@dataclass(frozen=True, eq=False)
class _Recipe:
    """How one is put together. It holds no tensor."""

    kind: Any
    parts: dict[str, _Recipe | None]
    context: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(value: Any) -> _Recipe | None:
        if not _is_wrapper(value):
            return None
        names, context = value.__tensor_flatten__()
        parts = {name: _Recipe.of(getattr(value, name)) for name in names}
        return _Recipe(type(value), parts, context, value.shape, value.stride())

    def paths(self) -> Iterator[tuple[str, ...]]:
        for name, part in self.parts.items():
            yield from ((name, *rest) for rest in (part.paths() if part else [()]))

    def build(self, tensors: Iterator[Tensor]) -> Tensor:
        parts = {name: part.build(tensors) if part else next(tensors) for name, part in self.parts.items()}
        return self.kind.__tensor_unflatten__(parts, self.context, self.shape, self.strides)


@dataclass(frozen=True)
class Unwrapped:
    graph: fx.GraphModule
    sources: list[int]
    """For each of its inputs, the original one that it comes from."""
    _inputs: list[list[tuple[str, ...]]]
    _outputs: list[_Recipe | None]

    @property
    def wraps_results(self) -> bool:
        return any(self._outputs)

    def inputs_of(self, values: Sequence[Any]) -> list[Any]:
        return [_at(value, path) for value, paths in zip(values, self._inputs, strict=True) for path in paths]

    def around(self, run: Run) -> Run:
        """Takes and gives what the original graph does."""

        def call(*values: Any) -> Sequence[Any]:
            results = iter(run(*self.inputs_of(values)))
            return [recipe.build(results) if recipe else next(results) for recipe in self._outputs]

        return call


def unwrapped(module: fx.GraphModule, inputs: Sequence[Any]) -> Unwrapped | None:
    """None if it has no subclass, or one whose parts would not behave as the whole does."""
    placeholders = module.graph.find_nodes(op="placeholder")
    pairs = [(example_value(node), real) for node, real in zip(placeholders, inputs, strict=True) if _is_wrapper(real)]
    results = list(filter(_is_wrapper, output_values(module)))
    if not (pairs or results) or not all(map(_can_unwrap, [*(fake for fake, _ in pairs), *results])):
        return None
    if any(not real.is_inference() and version_of(fake) != version_of(real) for fake, real in pairs):
        return None  # A write may replace its parts.
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    recipes = list(map(_Recipe.of, inputs))
    paths: list[list[tuple[str, ...]]] = [list(recipe.paths()) if recipe else [()] for recipe in recipes]
    parts = [[_part(graph, node, path) for path in own] for node, own in zip(placeholders, paths, strict=True)]
    for node, recipe, own in zip(placeholders, recipes, parts, strict=True):
        copies[node] = _call(graph, _builder(recipe), own, example_value(node)) if recipe else own[0]
    outputs: Any = graph.graph_copy(module.graph, copies)
    returned = [_Recipe.of(example_value(each)) for each in outputs]
    graph.output(tuple(itertools.chain(*map(lambda *each: _taken_apart(graph, *each), outputs, returned))))
    sources = [place for place, own in enumerate(paths) for _ in own]
    return Unwrapped(fx.GraphModule(module, graph), sources, paths, returned)


def _is_wrapper(value: Any) -> bool:
    return isinstance(value, Tensor) and bool(inner_tensors(value))


def _can_unwrap(fake: Tensor) -> bool:
    # Its gradient would go to its parts. Checks would repeat a distributed one's collectives on one rank alone.
    is_special = fake.is_nested or type(fake).__module__.startswith("torch.distributed")
    is_static = all(type(size) is int for size in (*fake.shape, *fake.stride()))
    names = fake.__tensor_flatten__()[0]  # type: ignore[attr-defined]
    has_gradient = torch.is_grad_enabled() and fake.requires_grad
    parts = inner_tensors(fake)
    if is_special or has_gradient or not is_static or len(parts) != len(names):
        return False
    return all(map(_can_unwrap, filter(_is_wrapper, parts)))


def _at(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = getattr(value, name)
    return value


def _part(graph: fx.Graph, placeholder: fx.Node, path: tuple[str, ...]) -> fx.Node:
    node = graph.placeholder("_".join([placeholder.name, *(f"part_{name}" for name in path)]))
    node.meta = placeholder.meta | {"example_value": _at(example_value(placeholder), path)}
    return node


def _builder(recipe: _Recipe) -> Callable[..., Tensor]:
    def put_together(*tensors: Tensor) -> Tensor:
        return recipe.build(iter(tensors))

    return put_together


def _taken_apart(graph: fx.Graph, node: fx.Node, recipe: _Recipe | None) -> list[fx.Node]:
    paths = recipe.paths() if recipe else ()
    return [_call(graph, _at, [node, path], _at(example_value(node), path)) for path in paths] or [node]


def _call(graph: fx.Graph, function: Callable[..., Any], args: Sequence[Any], example: Any) -> fx.Node:
    node = graph.call_function(function, tuple(args))
    node.meta["example_value"] = example
    return node
