"""Validates a graph that came from a file, since kernels are generated from its numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiler.ir.aten import call, overload, parameters, run_graph
from compiler.ir.graph import Graph, Node, TensorType
from compiler.ir.layout import is_dense
from compiler.ir.serialization import dtype_name
from compiler.lowering.ops.narrow import NARROW_OPS
from compiler.saved.errors import InvalidError, quoted, require
from compiler.saved.op_names import ATEN_OPS, WORDS
from compiler.support.torch_private import schema_of

_ROLES = ("weight", "state", "argument", "constant")
_MESSAGES = ("assert_msg", "api_name")
_NUMBERS = (bool, int, float, complex)
_PLAIN_TYPES: dict[str, tuple[type, ...]] = {
    "bool": (bool, int),
    "int": (int, bool),
    "float": (float, int, bool),
    "number": _NUMBERS,
    "Tensor": _NUMBERS,
    "ScalarType": (torch.dtype, int),
    "Layout": (torch.layout, int),
    "MemoryFormat": (torch.memory_format,),
    "Device": (torch.device,),
}
_PORTABLE_TWINS: dict[str, tuple[str, list[Any]]] = {
    "aten.cudnn_batch_norm.default": ("aten.native_batch_norm.default", []),
    "aten.miopen_batch_norm.default": ("aten.native_batch_norm.default", []),
    "aten.cudnn_grid_sampler.default": ("aten.grid_sampler_2d.default", [0, 0, True]),
}
"""Each vendor op's portable equivalent, which takes the same arguments followed by these."""
DEVICE_TYPES = ("cpu", "cuda")


class UnknownOpError(InvalidError):
    def __init__(self, node: Node) -> None:
        super().__init__(f"the op {quoted(node.op)} is not one that a saved model may use")
        self.node = node


def check_graph(graph: Graph) -> None:
    """Validates a graph, and gives each op its arguments in the order of this torch release's schema."""
    for node in graph.inputs:
        require(node.op == "input" and node.args in [{"role": role} for role in _ROLES], "an input has no role")
        require(_is_type(node.result) and is_dense(node.type), "an input has no valid type")
    for node in graph.nodes:
        check_op(node)
        results = node.result if isinstance(node.result, tuple) else [node.result]
        require(all(each is None or _is_type(each) for each in results), f"{node.op} has no valid type")
        if node.op == "getitem":
            _check_getitem(node)
        elif node.op == "nbtune.strided":
            _check_strided(node)
        else:
            node.args = _arguments(node)
    require(all(node.is_tensor for node in graph.outputs), "an output is not a tensor")


def check_op(node: Node) -> None:
    if node.op in ("getitem", "nbtune.strided", "nbtune.attention.default", "nbtune.grouped_mm.default", *NARROW_OPS):
        return
    match str(node.op).split("."):
        case ["aten", name, variant] if name in ATEN_OPS and hasattr(torch.ops.aten, name):
            if variant in getattr(torch.ops.aten, name).overloads():
                schema = schema_of(overload(node.op))
                if not schema.is_mutable and all(
                    str(each.type) in ("Tensor", "List[Tensor]") for each in schema.returns
                ):
                    return
    raise UnknownOpError(node)


def check_view(base: TensorType, shape: Any, strides: Any, offset: Any) -> None:
    view = TensorType(tuple(shape), tuple(strides), base.dtype, base.device)
    fits = _is_type(view) and is_count(offset) and (not view.numel or offset + view.extent <= base.extent)
    require(fits, "a view reaches outside its tensor")


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def portable(graph: Graph, device: str) -> Graph:
    """A copy on one kind of device, without the ops that only one vendor has."""
    graph = graph.moved(device)
    for node in graph.nodes:
        if node.op in _PORTABLE_TWINS:
            node.op, further = _PORTABLE_TWINS[node.op]
            names = [parameter.name for parameter in parameters(node.op)]
            node.args = dict(zip(names, [*node.args.values(), *further], strict=True))
    for node in [node for node in graph.nodes if node.args.get("half_to_float")]:  # Only CUDA has this softmax.
        source = node.source
        args = {"self": source, "dtype": node.dtype}
        cast = Node("aten._to_copy.default", args, replace(source.type, dtype=node.dtype))
        cast.args = _arguments(cast)
        graph.nodes.insert(graph.nodes.index(node), cast)
        node.args |= {"self": cast, "half_to_float": False}
    return graph


def check_types(graph: Graph, inputs: Sequence[Tensor]) -> None:
    """Runs the graph in ATen to check each op's stated shape and dtype, which a kernel would take on trust."""
    nodes, users = iter(graph.nodes), graph.users()

    def call_and_compare(op: str, args: dict[str, Any]) -> Any:
        node, result = next(nodes), call(op, args)
        if "split" in op:  # Where a part starts follows from the sizes of those before it.
            parts = node.result if isinstance(node.result, tuple) else ()
            require(
                [part.shape for part in result] == [part and part.shape for part in parts], f"{op} splits otherwise"
            )
        # Devices differ in the statistics that a norm returns on the side.
        if node.is_tensor and (op != "getitem" or users[node] or node in graph.outputs):
            found = (result.shape, result.dtype, result.device.type) if isinstance(result, Tensor) else None
            stated = f"{dtype_name(node.dtype)}{list(node.shape)}"
            require(found == (node.shape, node.dtype, node.type.device), f"{op} does not give the {stated} stated")
        return result

    run_graph(graph, inputs, call_and_compare)


def _is_type(tensor: object) -> bool:
    return (
        isinstance(tensor, TensorType)
        and isinstance(tensor.dtype, torch.dtype)
        and tensor.device in DEVICE_TYPES
        and len(tensor.shape) == len(tensor.strides)
        and all(map(is_count, (*tensor.shape, *tensor.strides)))
    )


def _check_getitem(node: Node) -> None:
    require(list(node.args) == ["source", "index"], "getitem has the wrong arguments")
    source, index = node.args.values()
    is_tuple = isinstance(source, Node) and isinstance(source.result, tuple)
    require(is_tuple and is_count(index) and source.result[index] == node.result, "getitem takes what is not there")


def _check_strided(node: Node) -> None:
    require(list(node.args) == ["source", "shape", "strides", "offset", "source_strides"], "a view is malformed")
    source, shape, strides, offset, source_strides = node.args.values()
    base = replace(source.type, strides=tuple(source_strides))
    require(all(type(each) is list for each in (shape, strides, source_strides)), "a view is malformed")
    require(_is_type(base) and is_dense(base), "a view is malformed")
    check_view(base, shape, strides, offset)


def _arguments(node: Node) -> dict[str, Any]:
    known = {parameter.name: parameter for parameter in parameters(node.op)}
    if unknown := sorted(node.args.keys() - known.keys()):
        raise InvalidError(f"{node.op} takes no {quoted(unknown[0])} in torch {torch.__version__}")
    for name, parameter in known.items():
        if name not in node.args:
            require(parameter.has_default_value(), f"{node.op} lacks its {name}")
        elif not (_fits(node.args[name], parameter.real_type) or (name in _MESSAGES and type(node.args[name]) is str)):
            raise InvalidError(f"{node.op} cannot take {quoted(node.args[name])} as its {name}")
    return {name: node.args.get(name, parameter.default_value) for name, parameter in known.items()}


def _fits(value: Any, kind: Any) -> bool:
    if isinstance(kind, torch.OptionalType):
        return value is None or _fits(value, kind.getElementType())
    if isinstance(kind, torch.ListType):  # ATen repeats a lone number as often as it needs.
        return all(_fits(item, kind.getElementType()) for item in (value if type(value) is list else [value]))
    if isinstance(value, Node):
        return str(kind) == "Tensor" and value.is_tensor
    if type(value) is str:
        return str(kind) == "str" and value in WORDS
    if isinstance(value, torch.device) and (value.type not in DEVICE_TYPES or value.index is not None):
        return False
    return type(value) in _PLAIN_TYPES.get(str(kind), ())
