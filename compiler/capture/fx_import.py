"""Reads a functional FX graph into our own, and keeps aside what is not functional about it."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from compiler.capture.fx_graphs import producer_of
from compiler.capture.origins import origin_of
from compiler.capture.symbols_private import SYMBOLIC, Translator, hint_of
from compiler.ir.aten import OWN_OPS, parameters
from compiler.ir.graph import Graph, InputOrder, Node, TensorType, input_node
from compiler.ir.layout import densified, is_dense
from compiler.ir.sizes import symbols_in
from compiler.support.errors import UnsupportedGraphError
from compiler.support.tensors import is_plain_tensor
from compiler.support.torch_private import schema_of

_DROPPED = (
    "aten._assert_tensor_metadata.default",
    "aten.sym_constrain_range_for_size.default",
    "aten._assert_scalar.default",
)
_BY_STRIDES = ("aten.as_strided.default", "aten.unfold.default", "aten.diagonal.default")
_UNREAD_BOX = TensorType((), (), torch.int64, "cpu")


@dataclass(frozen=True)
class Result:
    """How to make one of the FX graph's outputs from a tensor of ours."""

    source: int
    """A position in the graph's inputs if `of_input`, else in its outputs."""
    of_input: bool
    view: tuple[tuple[int, ...], tuple[int, ...], int] | None
    """Shape, strides and offset, where it is a view of that tensor."""


@dataclass(frozen=True)
class Captured:
    graph: Graph
    """Its inputs are the placeholders and then `constants`."""
    constants: tuple[torch.Tensor, ...]
    results: tuple[Any, ...]
    """A `Result` for each tensor, and any other output as it is."""
    mutations: tuple[tuple[int, int], ...]
    """Pairs of an input's position and that of the output which is written to it."""
    keyed_inputs: InputOrder | None = None
    """The inputs as the graph's key lists them, if not as the graph does."""


def import_fx(module: fx.GraphModule, weights: Collection[int], translate: Translator | None = None) -> Captured:
    """`weights` are the positions of the placeholders that the model holds. `translate` knows its symbols, if any."""
    return _Importer(module, weights, translate).run()


def recall(tensor: torch.Tensor) -> torch.Tensor:
    """In a graph, this marks where a backward pass starts to compute again what its forward pass did."""
    return tensor


class _Importer:
    def __init__(self, module: fx.GraphModule, weights: Collection[int], translate: Translator | None) -> None:
        self.module, self.weights = module, weights
        self.is_symbolic, self.translate = translate is not None, translate or Translator()
        self.graph = Graph([], [], [])
        self.nodes: dict[fx.Node, Any] = {}
        self.constants: list[torch.Tensor] = []
        self.mutations: dict[int, int] = {}
        self.devices: set[torch.device] = set()

    def run(self) -> Captured:
        traced = list(self.module.graph.nodes)
        for position, node in enumerate(node for node in traced if node.op == "placeholder"):
            # Torch 2.11 records no value for a float that an op has fixed, and that nothing reads any more.
            if self.is_number(value := node.meta.get("val", 0.0 if self.is_symbolic and not node.users else None)):
                self.graph.inputs.append(input_node(_UNREAD_BOX, "constant"))
                self.nodes[node] = self.translate(value)
            else:
                self.add_input(node, self.type_of(value), "weight" if position in self.weights else "argument")
        for node in traced:
            if node.op == "get_attr":
                self.add_constant(node)
            elif node.op not in ("placeholder", "output"):
                self.add_call(node)
        if len(self.devices - {torch.device("cpu")}) > 1:
            raise UnsupportedGraphError("it spans several devices")
        outputs = traced[-1].args[0]
        results = tuple(self.result(out) if isinstance(out, fx.Node) else out for out in outputs)
        return Captured(self.graph, tuple(self.constants), results, tuple(self.mutations.items()))

    def type_of(self, value: Any) -> TensorType:
        if not isinstance(value, torch.Tensor):
            raise UnsupportedGraphError(f"it computes with a {type(value).__name__}, whose value depends on the data")
        if not is_plain_tensor(value) or not (self.is_symbolic or _is_static(value)):
            raise UnsupportedGraphError("it holds a tensor that is not a plain, dense one of a fixed size")
        self.devices.add(value.device)
        found = TensorType.of(value)
        return (
            replace(found, shape=self.translate(found.shape), strides=self.translate(found.strides))
            if self.is_symbolic
            else found
        )

    def is_number(self, value: Any) -> bool:
        return self.is_symbolic and isinstance(value, (*SYMBOLIC, int, float))

    def add_input(self, traced: fx.Node, tensor: TensorType, role: Any) -> None:
        # An input with gaps or overlaps is copied to a dense one in each call.
        if not symbols_in([tensor.shape, tensor.strides]):
            tensor = replace(tensor, strides=densified(tensor.shape, tensor.strides))
        self.nodes[traced] = input_node(tensor, role)
        self.graph.inputs.append(self.nodes[traced])

    def add_constant(self, traced: fx.Node) -> None:
        value = operator.attrgetter(str(traced.target))(self.module)
        if isinstance(value, fx.GraphModule):
            raise UnsupportedGraphError("it holds control flow or another higher-order op")
        self.add_input(traced, self.type_of(value), "constant")
        self.constants.append(value)

    def add_call(self, traced: fx.Node) -> None:
        op = "getitem" if traced.target is operator.getitem else str(traced.target)
        if op in _DROPPED:
            return
        if self.is_number(value := traced.meta.get("val")):
            self.nodes[traced] = self.translate(value)
            return
        if op == "getitem" and type(number := traced.all_input_nodes[0].meta["val"][traced.args[1]]) is int:
            self.nodes[traced] = number
            return
        if traced.target is recall:
            op, args = "nbtune.recall", {"source": self.argument(traced.args[0])}
        elif op == "getitem":
            args = {"source": self.argument(traced.args[0]), "index": traced.args[1]}
        elif hasattr(traced.target, "overloadpacket"):
            args = self.named_arguments(op, traced)
        else:
            raise UnsupportedGraphError(f"it calls {getattr(traced.target, '__name__', op)}, which is not an ATen op")
        if op == "aten.copy_.default" and args["self"].op == "input":
            self.add_mutation(args["self"], args["src"])
            self.nodes[traced] = args["self"]
            return
        if op not in OWN_OPS and schema_of(traced.target).is_mutable:
            raise UnsupportedGraphError(f"{op} works in place")
        if op in _BY_STRIDES or op == "aten.as_strided_scatter.default":
            op, args = self.by_strides(op, args, traced)
        self.nodes[traced] = Node(op, args, self.result_type(traced.meta.get("val")), origin_of(traced.meta))
        self.graph.nodes.append(self.nodes[traced])

    def result_type(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            # A number, such as the sequence length that attention returns, is filled in where it is used.
            return tuple(
                None if type(part) is int or self.is_number(part) else self.result_type(part) for part in value
            )
        return None if value is None else self.type_of(value)

    def named_arguments(self, op: str, traced: fx.Node) -> dict[str, Any]:
        given = dict(zip((parameter.name for parameter in parameters(op)), traced.args, strict=False)) | traced.kwargs
        return {
            parameter.name: self.argument(given.get(parameter.name, _default(parameter)))
            for parameter in parameters(op)
        }

    def argument(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.argument(item) for item in value]
        if self.is_number(value):
            return self.translate(value)
        if isinstance(value, torch.Tensor | torch.Generator | torch.SymInt):
            raise UnsupportedGraphError(f"an op takes a {type(value).__name__} from outside the graph")
        return self.nodes[value] if isinstance(value, fx.Node) else value

    def by_strides(self, op: str, args: dict[str, Any], traced: fx.Node) -> tuple[str, dict[str, Any]]:
        """These ops see memory, so they are tied to the layout that eager gives their base."""
        first = traced.all_input_nodes[0]
        root = alias_root(first)
        base, view = root.meta["val"], traced.meta["val"]
        if root.op == "placeholder" and args.get("storage_offset") is not None:
            raise UnsupportedGraphError(
                f"{op} counts from the start of an input's storage, which differs between calls"
            )
        if not (_is_static(base) and _is_static(view)):
            if op == "aten.as_strided.default" and self.addresses(first.meta["val"]) == self.addresses(view):
                return "aten.view.default", {"self": args["self"], "size": args["size"]}
            if "as_strided" in op:
                raise UnsupportedGraphError(f"{op} sees the memory of a tensor whose size varies")
            return op, args
        if op in _BY_STRIDES and is_dense(TensorType.of(base)) and base.dtype == view.dtype:
            offset = view.storage_offset() - base.storage_offset()
            if offset >= 0 and offset + TensorType.of(view).extent <= base.numel():
                geometry = {"shape": list(view.shape), "strides": list(view.stride()), "offset": offset}
                return "nbtune.strided", {"source": self.nodes[root], **geometry, "source_strides": list(base.stride())}
        whole = root is first and is_dense(TensorType.of(base)) and not base.storage_offset()
        if "as_strided" in op and not (whole and "scatter" in op):
            raise UnsupportedGraphError(f"{op} reaches memory outside the tensor that it is given")
        return op, args

    def addresses(self, tensor: torch.Tensor) -> list[Any]:
        """Equal for tensors that differ only in dimensions of 1, as a global pool restrides them."""
        steps = zip(self.translate(tensor.shape), self.translate(tensor.stride()), strict=True)
        return [self.translate(tensor.storage_offset()), *(step for step in steps if step[0] != 1)]

    def add_mutation(self, target: Node, value: Node) -> None:
        if target.args["role"] == "weight":
            target.args["role"] = "state"
        self.mutations[self.graph.inputs.index(target)] = self.output(value)

    def output(self, node: Node) -> int:
        if node not in self.graph.outputs:
            self.graph.outputs.append(node)
        return self.graph.outputs.index(node)

    def result(self, traced: fx.Node) -> Any:
        if not isinstance(self.nodes[traced], Node):
            return self.nodes[traced]
        if self.nodes[traced].result is None:
            return None
        root = alias_root(traced)
        base, value = root.meta["val"], traced.meta["val"]
        is_viewable = root.op == "placeholder" or (traced_type(base).numel and is_dense(traced_type(base)))
        if root.op == "get_attr" or base.dtype != value.dtype or not is_viewable:
            root = traced
        view = None
        if root is not traced:
            view = self.translate((value.shape, value.stride(), value.storage_offset() - base.storage_offset()))
        node = self.nodes[root]
        if node.op == "input" and node.args["role"] != "constant":
            return Result(self.graph.inputs.index(node), True, view)
        return Result(self.output(node), False, view)


def traced_type(tensor: torch.Tensor) -> TensorType:
    """With the sizes of the call that was traced."""
    found = TensorType.of(tensor)
    return replace(found, shape=tuple(map(hint_of, found.shape)), strides=tuple(map(hint_of, found.strides)))


def _is_static(tensor: torch.Tensor) -> bool:
    return all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride()))


def _default(parameter: Any) -> Any:
    value = parameter.default_value
    if isinstance(value, int) and "MemoryFormat" in str(parameter.real_type):
        return torch.contiguous_format
    return value


def alias_root(node: fx.Node) -> fx.Node:
    """The tensor whose memory a chain of views shares."""
    while True:
        producer = producer_of(node)
        if not getattr(producer.target, "is_view", False):
            return node
        node = producer.all_input_nodes[0]
