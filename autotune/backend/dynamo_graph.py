"""A graph as Dynamo hands it over, and the same graph with its symbolic sizes and scalars fixed."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from autotune.backend.graph_private import break_after, is_all_dynamic, is_static, traced_modules
from compiler.capture.places import first_line, users_line
from compiler.capture.symbolic import is_symbolic, symbols_of
from compiler.capture.symbols_private import Translator
from compiler.engine.settings import Fallback
from compiler.ir.symbols import has_negative_zero
from compiler.support.errors import UnsupportedGraphError
from compiler.support.tensors import is_plain_tensor
from compiler.support.torch_private import final_grad_mode


class DynamoGraph:
    """Dynamo keeps it for good, so it keeps none of the inputs. Lists are of positions among the inputs."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self.graph, self.attached = _lift_attributes(graph)
        """The graph takes Dynamo's inputs, and then the attached tensors."""
        placeholders = graph.graph.find_nodes(op="placeholder")
        self.scalars: list[int] = []
        self.weights: list[int] = []
        self.arguments: list[int] = []
        for place, (node, value) in enumerate(zip(placeholders, inputs, strict=True)):
            if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) or _is_boxed_float(node, value):
                self.scalars.append(place)
            else:
                (self.weights if isinstance(value, nn.Parameter) or is_static(node) else self.arguments).append(place)
        self.weights += range(len(inputs), len(inputs) + len(self.attached))
        self.held = [place - sum(scalar < place for scalar in self.scalars) for place in self.weights]
        """The positions of the weights once the scalars are left out."""
        tensors = [inputs[place] for place in range(len(inputs)) if place not in self.scalars]
        self.has_symbols = is_symbolic(graph) and all(map(_is_plain, tensors)) and _has_free_symbols(graph)
        self._floats = [place for place in self.scalars if isinstance(inputs[place], Tensor)]
        self.symbols_vary = not is_all_dynamic()
        """Whether each symbol was marked dynamic or seen to vary. If not, a size is padded only once it varies."""
        modules = traced_modules()
        self.where = first_line(graph)
        self.name = type(modules[0]).__name__ if modules else f"The graph from {self.where}"
        # Dynamo traces again when the grad mode changes, or which inputs need gradients.
        needs_gradients = any(getattr(value, "requires_grad", False) for value in (*inputs, *self.attached))
        # A slice of a container is a new module, and so always in train mode.
        layers = [module for module in modules if not isinstance(module, nn.ModuleList | nn.Sequential)]
        is_eval = bool(layers) and not any(layer.training for layer in layers)
        ends_in_no_grad = not final_grad_mode(graph.graph, True)
        self.trains = torch.is_grad_enabled() and (ends_in_no_grad or (needs_gradients and not is_eval))
        self.fallbacks: list[Fallback] = []
        if found := break_after(graph):
            headline = found.message.strip().partition("\n")[0][:80]
            where = users_line(found.stack) or self.where
            self.fallbacks.append(Fallback("graph_break", headline, where, "torch.compile ended the graph here."))

    def scalar_values(self, inputs: Sequence[Any]) -> list[Any]:
        values = [inputs[place] for place in self.scalars]
        return [value.item() if isinstance(value, Tensor) else value for value in values]

    def has_negative_zero(self, inputs: Sequence[Any]) -> bool:
        return has_negative_zero([inputs[place].item() for place in self._floats])

    def specialized(self, values: Sequence[Any]) -> fx.GraphModule:
        """It takes the inputs that are not scalars."""
        placeholders = self.graph.graph.find_nodes(op="placeholder")
        fixed = {placeholders[place]: value for place, value in zip(self.scalars, values, strict=True)}
        graph = fx.Graph()
        copies = {node: graph.node_copy(node) for node in placeholders if node not in fixed}
        for node, value in fixed.items():
            # A node and not a literal, which fx would write as `-2 ** x`.
            copies[node] = graph.call_function(operator.getitem, ((value,), 0))
            copies.update({user: copies[node] for user in node.users if _is_item(user)})
        graph.output(graph.graph_copy(self.graph.graph, copies))
        return fx.GraphModule(self.graph, graph)


def _lift_attributes(module: fx.GraphModule) -> tuple[fx.GraphModule, tuple[Tensor, ...]]:
    """Dynamo makes attributes of tensors with a fixed address, such as an optimiser's state. They still change."""
    graph = fx.Graph()
    copies = {node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")}
    lifted: dict[Tensor, fx.Node] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr" and isinstance(value := operator.attrgetter(node.target)(module), Tensor):
            if value not in lifted:
                lifted[value] = graph.placeholder(f"attached_{len(lifted)}")
                lifted[value].meta["example_value"] = node.meta.get("example_value", value)
            copies[node] = lifted[value]
    graph.output(graph.graph_copy(module.graph, copies))
    return fx.GraphModule(module, graph), tuple(lifted)


def _has_free_symbols(graph: fx.GraphModule) -> bool:
    """Ops may have fixed them all, as a weight fixes a width."""
    try:
        return bool(symbols_of(graph, Translator()).sources)
    except UnsupportedGraphError:  # It is raised again, and told, at the first call.
        return True


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and is_plain_tensor(value)


def _is_boxed_float(placeholder: fx.Node, value: Any) -> bool:
    """Dynamo passes a float that may change as a tensor, and reads it with `item()`."""
    is_box = type(value) is Tensor and value.is_cpu and not value.dim() and value.dtype == torch.float64
    return is_box and bool(placeholder.users) and all(map(_is_item, placeholder.users))


def _is_item(node: fx.Node) -> bool:
    return node.op == "call_method" and node.target == "item"
