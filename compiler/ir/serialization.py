"""Graphs as JSON. Nothing in it is code: ops and constants are named, and looked up when it is read."""

import hashlib
import json
import math
from typing import Any

import torch

from compiler.ir.graph import Graph, Node, TensorType
from compiler.ir.sizes import Size
from compiler.support.errors import UnsupportedGraphError

_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def digest(data: Any, length: int) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:length]


def type_to_json(tensor: TensorType, with_device: bool = True) -> list[Any]:
    return [list(tensor.shape), list(tensor.strides), dtype_name(tensor.dtype), tensor.device if with_device else ""]


def type_from_json(data: list[Any]) -> TensorType:
    shape, strides, dtype, device = data
    return TensorType(tuple(shape), tuple(strides), named_constant(dtype), device)


def dtype_name(dtype: torch.dtype | torch.layout | torch.memory_format) -> str:
    return str(dtype).removeprefix("torch.")


def numbering(graph: Graph) -> dict[Node, int]:
    return {node: number for number, node in enumerate([*graph.inputs, *graph.nodes])}


def graph_to_json(graph: Graph, with_devices: bool = True) -> dict[str, Any]:
    numbers = numbering(graph)

    def encode(value: Any) -> Any:
        if isinstance(value, Node):
            return {"node": numbers[value]}
        if isinstance(value, list):
            return [encode(item) for item in value]
        if isinstance(value, TensorType):
            return {"tensor": type_to_json(value, with_devices)}
        if isinstance(value, _NAMED):
            return {"torch": dtype_name(value)}
        if isinstance(value, torch.device):
            return {"device": value.type if with_devices else ""}
        if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
            return {type(value).__name__: str(value)}
        if value is None or isinstance(value, bool | int | float | str | Size):  # A `Size` is left to the caller.
            return value
        raise UnsupportedGraphError(f"an op takes a {type(value).__name__}")

    def row(node: Node) -> list[Any]:
        result = list(node.result) if isinstance(node.result, tuple) else node.result
        return [node.op, [[name, encode(value)] for name, value in node.args.items()], encode(result)]

    return {
        "inputs": [row(node) for node in graph.inputs],
        "nodes": [row(node) for node in graph.nodes],
        "outputs": [numbers[node] for node in graph.outputs],
    }


def graph_from_json(data: dict[str, Any]) -> Graph:
    nodes: list[Node] = []
    readers: dict[str, Any] = {
        "node": nodes.__getitem__,
        "tensor": type_from_json,
        "torch": named_constant,
        "device": torch.device,
        "float": float,
        "complex": complex,
    }

    def decode(value: Any) -> Any:
        if isinstance(value, dict):
            [(tag, content)] = value.items()
            return readers[tag](content)
        return [decode(item) for item in value] if isinstance(value, list) else value

    for op, args, result in [*data["inputs"], *data["nodes"]]:
        result = tuple(decode(result)) if isinstance(result, list) else decode(result)
        nodes.append(Node(op, {name: decode(value) for name, value in args}, result))
    count = len(data["inputs"])
    return Graph(nodes[:count], nodes[count:], [nodes[number] for number in data["outputs"]])


def named_constant(name: str) -> Any:
    value = vars(torch).get(name)
    if not isinstance(value, _NAMED):
        raise ValueError(f"torch has no dtype, layout or memory format called {name!r}")
    return value
