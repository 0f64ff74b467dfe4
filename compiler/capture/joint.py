"""Reads the traced forward and backward pass into one graph of ours, which is planned as a whole."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, fx

from compiler.capture.checkpoints import recompute_checkpointed
from compiler.capture.fx_graphs import traced_value
from compiler.capture.fx_import import Captured, Result, import_fx, traced_type
from compiler.capture.symbols_private import Translator
from compiler.capture.tracing_private import Joint
from compiler.ir.graph import Graph, Node, TensorType, input_node
from compiler.ir.layout import densified, is_dense
from compiler.support.errors import UnsupportedGraphError


@dataclass(frozen=True)
class TrainingGraph:
    """Sets of results are bit masks, in the order of `differentiable`."""

    captured: Captured
    """Its inputs are the call's, a gradient for each of `differentiable`, constants, and a flag for each of `gates`."""
    outputs: list[int]
    """Those of the graph's outputs that the forward pass hands out."""
    differentiable: list[int]
    """Positions in `outputs`."""
    updated: list[int]
    """The inputs that are written to where autograd must see it."""
    results: list[Any]
    """The new values of `updated`, then what the call returns: made from `outputs`."""
    detached: set[int]
    """Those of `results` that are views through which no gradient flows."""
    gradients: dict[int, tuple[int, int]]
    """For an input: the graph's output that is its gradient, and the results that this comes from."""
    gates: list[int]
    """Each flag tells whether any of these results has a gradient."""


def import_joint(
    joint: Joint, weights: Collection[int], tensors: Sequence[Tensor], translate: Translator | None = None
) -> TrainingGraph:
    """It has no gates yet. `translate` knows its symbols, if any."""
    traced = joint.graph.graph
    recompute_checkpointed(traced)
    values = list(cast(Sequence[Any], traced.output_node().args[0]))
    count = len(values) - len(tensors)
    made = [
        place for place in range(count) if isinstance(traced_value(values[place]), Tensor) and place not in joint.views
    ]
    wanted = [place for place in range(len(tensors)) if values[count + place] is not None]
    inputs = [node.meta.get("val") for node in traced.find_nodes(op="placeholder")] if translate else tensors
    with traced.inserting_before(traced.output_node()):
        ends = [_own_copy(values[place], traced_value(values[place]), bool(translate)) for place in made]
        ends += [_own_copy(values[count + place], inputs[place], bool(translate)) for place in wanted]
    returned = range(len(joint.updated) + joint.count)
    results = [_result(joint, values, made, place, translate or Translator()) for place in returned]
    traced.output_node().args = (ends,)
    traced.eliminate_dead_code()
    captured = import_fx(joint.graph, weights, translate)
    for node in captured.graph.inputs:  # The backward pass may read what a write has replaced since, so it gets a copy.
        node.args["role"] = "argument" if node.args["role"] == "state" else node.args["role"]
    for node in captured.graph.inputs[len(tensors) :][: len(joint.differentiable)]:
        node.args["role"] = "gradient"
    numbers = [result.source for result in captured.results]
    return TrainingGraph(
        captured,
        numbers[: len(made)],
        [made.index(place) for place in joint.differentiable],
        joint.updated,
        results,
        {place for place, (_, _, flows) in joint.views.items() if not flows},
        {place: (number, -1) for place, number in zip(wanted, numbers[len(made) :], strict=True)},
        [],
    )


def with_gates(joint: TrainingGraph, tensors: Sequence[Tensor]) -> TrainingGraph:
    """For a graph of fixed sizes."""
    graph, sources, gates = _gate(joint.captured.graph)
    flags = tuple(torch.ones((), dtype=torch.bool, device=_device(flag, tensors)) for flag in gates.values())
    return replace(
        joint,
        captured=replace(joint.captured, graph=graph, constants=joint.captured.constants + flags),
        gradients={place: (number, sources[number] or -1) for place, (number, _) in joint.gradients.items()},
        gates=[results for results, _ in gates],
    )


def with_narrow_gradients(joint: TrainingGraph) -> TrainingGraph:
    """Under autocast, a weight's gradient is widened as the last op. Whoever reads it can do that on the way."""
    graph, narrow = joint.captured.graph, dict[int, Node]()
    for number, _ in joint.gradients.values():
        output = graph.outputs[number]
        cast = output.source if output.op == "aten.clone.default" else output
        if cast.op != "aten._to_copy.default" or cast.dtype != torch.float32:
            continue
        if (source := cast.source).dtype in (torch.bfloat16, torch.float16) and source.type.device == cast.type.device:
            args = {"self": source, "memory_format": None}
            narrow[number] = Node("aten.clone.default", args, replace(output.type, dtype=source.dtype), cast.origin)
    outputs = [narrow.get(number, node) for number, node in enumerate(graph.outputs)]
    narrowed = Graph(graph.inputs, [*graph.nodes, *narrow.values()], outputs)
    return replace(joint, captured=replace(joint.captured, graph=narrowed))


def _device(node: Node, tensors: Sequence[Tensor]) -> torch.device:
    return next(
        (each.device for each in tensors if each.device.type == node.type.device), torch.device(node.type.device)
    )


def _own_copy(node: fx.Node, like: Tensor, is_symbolic: bool) -> fx.Node:
    """An output that shares no memory, laid out as `like`. The plan writes it in place of `node` where it can."""
    copy, value = node.graph.call_function(torch.ops.aten.clone.default, (node,)), node.meta["val"]
    strides = like.stride() if is_symbolic else densified(like.shape, like.stride())  # Else each call closes the gaps.
    with value.fake_mode:
        copy.meta = node.meta | {"val": value.new_empty_strided(like.shape, strides)}
    return copy


def _result(joint: Joint, values: list[Any], made: list[int], place: int, translate: Translator) -> Any:
    if place not in joint.views:
        return Result(made.index(place), False, None) if place in made else translate(traced_value(values[place]))
    of_input, source, _ = joint.views[place]
    base = joint.graph.graph.find_nodes(op="placeholder")[source] if of_input else values[source]
    whole, view = base.meta["val"], values[place].meta["val"]
    if whole.dtype != view.dtype or not (of_input or is_dense(traced_type(whole))):
        raise UnsupportedGraphError("it returns a view in another dtype, or of a tensor with gaps")
    geometry = translate((view.shape, view.stride(), view.storage_offset() - whole.storage_offset()))
    return Result(source if of_input else made.index(source), of_input, None if base is values[place] else geometry)


def _gate(graph: Graph) -> tuple[Graph, list[int], dict[tuple[int, str], Node]]:
    """A result that the loss does not use gets a gradient of zeros, which can turn into NaN on a way that eager never
    takes. So a flag shuts each way where it joins another. Also gives the results behind each output, and the flags."""
    tangents = [node for node in graph.inputs if node.args["role"] == "gradient"]
    sources = dict.fromkeys(graph.inputs, 0) | {node: 1 << place for place, node in enumerate(tangents)}
    copies = {node: node for node in graph.inputs}
    flags: dict[tuple[int, str], Node] = {}
    nodes: list[Node] = []

    def gated(operand: Node, joined: int) -> Node:
        if sources[operand] in (0, joined) or operand in tangents or not operand.dtype.is_floating_point:
            return copies[operand]
        key = (sources[operand], operand.type.device)
        flag = flags.setdefault(key, input_node(TensorType((), (), torch.bool, operand.type.device), "gradient"))
        closed = Node("aten.logical_not.default", {"self": flag}, flag.type)
        result = replace(operand.type, strides=densified(operand.shape, operand.type.strides))
        args = {"self": copies[operand], "mask": closed, "value": 0}
        nodes.extend([closed, Node("aten.masked_fill.Scalar", args, result, operand.origin)])
        return nodes[-1]

    for node in graph.nodes:
        joined = 0
        for operand in node.operands:
            joined |= sources[operand]
        sources[node] = joined
        copies[node] = node.with_operands(functools.partial(gated, joined=joined))
        nodes.append(copies[node])
    outputs = [copies[node] for node in graph.outputs]
    return Graph([*graph.inputs, *flags.values()], nodes, outputs), [sources[node] for node in graph.outputs], flags
