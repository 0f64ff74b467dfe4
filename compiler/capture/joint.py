"""Reads the traced forward and backward pass into one graph of ours, which is planned as a whole."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, fx

from compiler.capture.checkpoints import recompute_checkpointed
from compiler.capture.fx_import import Captured, Result, import_fx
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
    results: list[Any]
    """The new values of the inputs that autograd sees updated, then what the call returns: made from `outputs`."""
    detached: set[int]
    """Those of `results` that are views through which no gradient flows."""
    gradients: dict[int, tuple[int, int]]
    """For an input: the graph's output that is its gradient, and the results that this comes from."""
    gates: list[int]
    """Each flag tells whether any of these results has a gradient."""


def import_joint(joint: Joint, weights: Collection[int], tensors: Sequence[Tensor]) -> TrainingGraph:
    traced = joint.graph.graph
    recompute_checkpointed(traced)
    values = list(cast(Sequence[Any], traced.output_node().args[0]))
    count = len(values) - len(tensors)
    made = [place for place in range(count) if isinstance(values[place], fx.Node) and place not in joint.views]
    wanted = [place for place in range(len(tensors)) if values[count + place] is not None]
    with traced.inserting_before(traced.output_node()):
        ends = [_own_copy(values[place], values[place].meta["val"]) for place in made]
        ends += [_own_copy(values[count + place], tensors[place]) for place in wanted]
    traced.output_node().args = (ends,)
    traced.eliminate_dead_code()
    captured = import_fx(joint.graph, weights)
    graph = captured.graph
    for node in graph.inputs:  # The backward pass may read what a write has replaced since, so it gets a copy.
        node.args["role"] = "argument" if node.args["role"] == "state" else node.args["role"]
    tangents = graph.inputs[len(tensors) : len(tensors) + len(joint.differentiable)]
    sources, gates = _gate(graph, tangents)
    flags = tuple(torch.ones((), dtype=torch.bool, device=_device(flag, tensors)) for flag in gates.values())
    numbers = [result.source for result in captured.results]
    gradients = zip(wanted, numbers[len(made) :], strict=True)
    return TrainingGraph(
        replace(captured, constants=captured.constants + flags),
        numbers[: len(made)],
        [made.index(place) for place in joint.differentiable],
        [_result(joint, values, made, place) for place in range(len(joint.updated) + joint.count)],
        {place for place, (_, _, flows) in joint.views.items() if not flows},
        {place: (number, sources[graph.outputs[number]] or -1) for place, number in gradients},
        [results for results, _ in gates],
    )


def _device(node: Node, tensors: Sequence[Tensor]) -> torch.device:
    return next(
        (each.device for each in tensors if each.device.type == node.type.device), torch.device(node.type.device)
    )


def _own_copy(node: fx.Node, like: Tensor) -> fx.Node:
    """An output that shares no memory, laid out as `like`. The plan writes it in place of `node` where it can."""
    copy, value = node.graph.call_function(torch.ops.aten.clone.default, (node,)), node.meta["val"]
    with value.fake_mode:
        copy.meta = node.meta | {"val": value.new_empty_strided(like.shape, densified(like.shape, like.stride()))}
    return copy


def _result(joint: Joint, values: list[Any], made: list[int], place: int) -> Any:
    if place not in joint.views:
        return Result(made.index(place), False, None) if place in made else values[place]
    of_input, source, _ = joint.views[place]
    base = joint.graph.graph.find_nodes(op="placeholder")[source] if of_input else values[source]
    whole, view = base.meta["val"], values[place].meta["val"]
    if whole.dtype != view.dtype or not (of_input or is_dense(TensorType.of(whole))):
        raise UnsupportedGraphError("it returns a view in another dtype, or of a tensor with gaps")
    geometry = (tuple(view.shape), tuple(view.stride()), view.storage_offset() - whole.storage_offset())
    return Result(source if of_input else made.index(source), of_input, None if base is values[place] else geometry)


def _gate(graph: Graph, tangents: list[Node]) -> tuple[dict[Node, int], dict[tuple[int, str], Node]]:
    """A result that the loss does not use gets a gradient of zeros, which can turn into NaN on a way that eager never
    takes. So a flag shuts each way where it joins another. Gives the results behind each node, and the flags."""
    sources = dict.fromkeys(graph.inputs, 0) | {node: 1 << place for place, node in enumerate(tangents)}
    flags: dict[tuple[int, str], Node] = {}
    nodes: list[Node] = []

    def gated(operand: Node, joined: int) -> Node:
        if sources[operand] in (0, joined) or operand in tangents or not operand.dtype.is_floating_point:
            return operand
        key = (sources[operand], operand.type.device)
        flag = flags.setdefault(key, input_node(TensorType((), (), torch.bool, operand.type.device), "gradient"))
        closed = Node("aten.logical_not.default", {"self": flag}, flag.type)
        result = replace(operand.type, strides=densified(operand.shape, operand.type.strides))
        args = {"self": operand, "mask": closed, "value": 0}
        nodes.extend([closed, Node("aten.masked_fill.Scalar", args, result, operand.origin)])
        return nodes[-1]

    for node in tangents:
        node.args["role"] = "gradient"
    for node in graph.nodes:
        joined = 0
        for operand in node.operands:
            joined |= sources[operand]
        sources[node] = joined
        node.args = node.with_operands(functools.partial(gated, joined=joined)).args
        nodes.append(node)
    graph.nodes = nodes
    graph.inputs += flags.values()
    return sources, flags
