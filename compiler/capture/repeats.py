"""Lowers a graph that repeats itself by tracing each distinct call once, and copying its ATen ops for the others.

If a call writes to nothing, its ops depend only on its constants and its operands' metadata. Dynamo's metadata says
which calls to trace ahead, all in one graph. The metadata of the ops copied so far then chooses each copy.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from compiler.capture.fx_graphs import example_value, traced_value
from compiler.capture.fx_import import alias_root
from compiler.capture.tracing_private import LOG_USAGE, Functionalized, fakes_like, is_unwritten_fake, lazy_module

Trace = Callable[[fx.GraphModule, Sequence[Tensor]], Functionalized]
"""Lowers a graph, for inputs with the strides and offsets of those tensors."""

_MOST_DISTINCT = 0.5  # The share of the calls. With more, their operands cost what is saved.
_MOST_MISSES = 16  # A call that is traced by itself costs as much as a dozen in one graph.
_LITERALS = {NoneType, EllipsisType, bool, int, float, complex, str}
_LITERALS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_ORIGIN = ("stack_trace", "nn_module_stack")


class _Entangled(Exception):
    """The graph is to be traced as a whole, as when a call needs a constant's value or changes something."""


@dataclass(frozen=True)
class _Call:
    node: fx.Node
    key: Hashable
    numbers: dict[fx.Node, int]
    """For each of the node's inputs, its position in `operands`. Several may be one tensor."""
    operands: list[Any]
    slots: list[Hashable]
    """Each operand's position and metadata."""


@dataclass(frozen=True)
class _Template:
    operands: list[fx.Node]
    ops: list[fx.Node]
    results: Sequence[fx.Node]
    owner: nn.Module
    """Holds its constants."""


def lower_repeats(module: fx.GraphModule, tensors: Sequence[Tensor], trace: Trace) -> Functionalized | None:
    """The graph that `trace` would give for the whole. None if it repeats too little, or must be traced as a whole."""
    try:
        return _Copier(trace).run(module.graph, tensors)
    except _Entangled:
        return None


class _Copier:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._graph, self._constants = trace, fx.Graph(), nn.Module()
        self._templates: dict[Hashable, _Template] = {}
        self._misses = 0

    def run(self, graph: fx.Graph, tensors: Sequence[Tensor]) -> Functionalized | None:
        inputs = graph.find_nodes(op="placeholder")
        *nodes, output = (node for node in graph.nodes if node.op != "placeholder" and node.target is not LOG_USAGE)
        if not all(map(_is_pure, nodes)):
            return None
        fakes = dict(zip(inputs, fakes_like(tensors), strict=True))
        calls = [
            _call(node, lambda each: fakes[each] if each in fakes else example_value(each), lambda tensor: tensor)
            for node in nodes
            if not _picks(node)
        ]
        distinct = {call.key: call for call in calls}.values()
        if not calls or len(distinct) > _MOST_DISTINCT * len(calls):
            return None
        self._learn(distinct)
        values: dict[fx.Node, Any] = {}
        for node, fake in fakes.items():
            values[node] = self._graph.placeholder(node.name)
            values[node].meta["val"] = fake
        for node in nodes:
            values[node] = values[node.args[0]][node.args[1]] if _picks(node) else self._copy(node, values)
        results: Any = fx.node.map_arg(output.args[0], values.__getitem__)
        if not all(isinstance(each, fx.Node) and alias_root(each).op != "placeholder" for each in results):
            return None
        self._graph.output(tuple(results))
        self._graph.eliminate_dead_code()
        return Functionalized(lazy_module(self._constants, self._graph), lambda inputs, run: run(inputs), [])

    def _copy(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        call = _call(node, values.__getitem__, traced_value)
        if call.key not in self._templates:  # Dynamo had other strides.
            self._misses += 1
            if self._misses > _MOST_MISSES:
                raise _Entangled
            self._learn([replace(call, operands=list(map(traced_value, call.operands)))])
        template, origin = self._templates[call.key], {name: node.meta[name] for name in _ORIGIN if name in node.meta}
        copies = dict(zip(template.operands, call.operands, strict=True))
        for op in template.ops:
            target = op.target
            if op.op == "get_attr":
                target = f"constant_{len(self._graph.nodes)}"
                setattr(self._constants, target, getattr(template.owner, str(op.target)))
            args, kwargs = fx.node.map_arg((op.args, op.kwargs), copies.__getitem__)
            copies[op] = self._graph.create_node(op.op, target, args, kwargs, f"op_{len(self._graph.nodes)}")
            copies[op].meta = origin | {"val": op.meta.get("val")}
        results = [copies[each] for each in template.results]
        return results[0] if isinstance(example_value(node), Tensor) else results

    def _learn(self, calls: Iterable[_Call]) -> None:
        """Traces them side by side, on inputs alone. A call's number stands for its line, and so marks its ops."""
        graph, calls, results = fx.Graph(), list(calls), []
        tensors = {slot: each for call in calls for slot, each in zip(call.slots, call.operands, strict=True)}
        inputs = {slot: graph.placeholder(f"operand_{number}") for number, slot in enumerate(tensors)}
        for number, call in enumerate(calls):
            given = {each: inputs[call.slots[place]] for each, place in call.numbers.items()}
            copy = graph.node_copy(call.node, given.__getitem__)
            copy.meta, example = {"stack_trace": str(number)}, example_value(call.node)
            parts = () if isinstance(example, Tensor) else range(len(example))
            results.append([graph.call_function(operator.getitem, (copy, part)) for part in parts] or [copy])
        graph.output([each for own in results for each in own])
        try:
            traced = self._trace(lazy_module(nn.Module(), graph), list(tensors.values()))
        except Exception:  # It may need a constant's value. If the fault is the graph's, the whole trace says so.
            raise _Entangled from None
        lowered: Any = traced.graph.graph
        operands, outputs = lowered.find_nodes(op="placeholder"), lowered.output_node().args[0]
        if traced.mutated or (len(operands), len(outputs)) != (len(inputs), sum(map(len, results))):
            raise _Entangled
        ops: dict[str, list[fx.Node]] = {str(number): [] for number in range(len(calls))}
        for op in list(lowered.nodes)[len(operands) : -1]:
            if op.meta.get("stack_trace") not in ops or has_free_symbols(op.meta.get("val")):
                raise _Entangled
            ops[op.meta["stack_trace"]].append(op)
        operands, outputs = dict(zip(inputs, operands, strict=True)), iter(outputs)
        for call, own, own_ops in zip(calls, results, ops.values(), strict=True):
            ends = [operands[slot] for slot in call.slots], [next(outputs) for _ in own]
            known = {*ends[0], *own_ops}
            if not known.issuperset([*ends[1], *(each for op in own_ops for each in op.all_input_nodes)]):
                raise _Entangled
            self._templates[call.key] = _Template(ends[0], own_ops, ends[1], traced.graph)


def _is_pure(node: fx.Node) -> bool:
    """Whether it is torch's own function, and only gives tensors. Others may set a mode, or count their calls."""
    package = str(getattr(node.target, "__module__", "")).partition(".")[0]
    if not (node.op == "call_method" or (node.op == "call_function" and package in ("torch", "_operator"))):
        return False
    value = example_value(node)
    return all(map(is_unwritten_fake, value if isinstance(value, tuple | list) and value else [value]))


def _picks(node: fx.Node) -> bool:
    """Whether it takes one of a call's several results."""
    is_item = node.target is operator.getitem and type(node.args[1]) is int
    return is_item and isinstance(node.args[0], fx.Node) and isinstance(example_value(node.args[0]), tuple | list)


def _call(node: fx.Node, operand_of: Callable[[fx.Node], Any], tensor_of: Callable[[Any], Any]) -> _Call:
    given = {each: operand_of(each) for each in node.all_input_nodes}
    operands = {id(each): each for each in given.values()}
    places = {key: place for place, key in enumerate(operands)}
    numbers = {each: places[id(operand)] for each, operand in given.items()}

    def described(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return "operand", numbers[value]
        if type(value) not in _LITERALS:
            raise _Entangled
        return repr(value)

    arguments = repr(fx.node.map_aggregate((node.args, node.kwargs), described))
    slots: list[Hashable] = list(enumerate(_metadata(tensor_of(each)) for each in operands.values()))
    return _Call(node, (node.op, node.target, arguments, *slots), numbers, list(operands.values()), slots)


def _metadata(tensor: Any) -> Hashable:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise _Entangled
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device
