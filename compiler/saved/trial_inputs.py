"""Synthesises arguments to build and check a loaded graph on, trying the tuner's operands until every op accepts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiler.fusion.spec import KernelSpec
from compiler.ir.aten import call, is_random, run_graph
from compiler.ir.graph import Graph, Node, TensorType, map_operands
from compiler.ir.layout import allocate
from compiler.lowering.ops.lookups import LOOKUPS, SCATTERS, indices_of
from compiler.lowering.ops.table import refusal
from compiler.saved.graphs import portable
from compiler.saved.op_names import DIVISIONS, VALUE_CHECKED_OPS
from compiler.support.draws import private_draws
from compiler.support.errors import KernelError
from compiler.verify.domains import make_operands

_Change = Callable[[Tensor], Tensor]

_FLOAT_CHANGES: list[_Change] = [lambda made: made, torch.sigmoid]  # The second suits a probability or a logarithm.
_INTEGER_CHANGES: list[_Change] = [
    lambda made: made,
    lambda made: torch.arange(made.shape[-1] if made.dim() else 1).expand(made.shape or 1).reshape(made.shape),
    lambda made: made.long() % 2,
    torch.zeros_like,
    torch.ones_like,
]


class _RefusedError(Exception):
    """An op does not take these values."""


def trial_inputs(
    graph: Graph, stored: Sequence[Tensor | None], device: torch.device, for_check: bool, sizes_vary: bool = False
) -> list[Tensor] | None:
    """`stored`, with made-up tensors for the missing ones. None if the graph refuses all that were tried.

    `for_check` prefers those that give no NaN, which would hide a kernel's faults. That takes a run of the whole graph.
    """
    missing = [node for node, tensor in zip(graph.inputs, stored, strict=True) if tensor is None]
    at_risk = _at_risk(graph, sizes_vary)
    last = max((place for place, node in enumerate(graph.nodes) if node in at_risk), default=-1)
    screened = graph if for_check else Graph(graph.inputs, graph.nodes[: last + 1], [])
    accepted = None
    for attempt in _attempts(_made_up(graph, missing)):
        made = (allocate(node.type, device).copy_(values) for node, values in zip(missing, attempt, strict=True))
        inputs = [next(made) if tensor is None else tensor for tensor in stored]
        try:
            with private_draws():
                outputs = _run_screened(screened, inputs, at_risk)
        except _RefusedError:
            continue
        if not any(output.isnan().any() for output in outputs):
            return inputs
        accepted = accepted or inputs
    return accepted


def accepts(graph: Graph, inputs: Sequence[Tensor]) -> bool:
    """Whether no op raises on their values."""
    try:
        with private_draws():
            _run_screened(graph, inputs, _at_risk(graph, sizes_vary=True))
    except _RefusedError:
        return False
    return True


def _attempts(made: list[Tensor]) -> Iterator[list[Tensor]]:
    are_floats = [tensor.is_floating_point() for tensor in made]
    for for_integers, for_floats in itertools.product(
        _INTEGER_CHANGES[: 1 if all(are_floats) else None], _FLOAT_CHANGES[: None if any(are_floats) else 1]
    ):
        yield [(for_floats if tensor.is_floating_point() else for_integers)(tensor) for tensor in made]


def _made_up(graph: Graph, arguments: list[Node]) -> list[Tensor]:
    """Random arguments, on the CPU. `make_operands` sees the ops that depend on them alone, and their lookups."""
    copies = {node: _operand(node.type) for node in arguments}
    part = Graph(list(copies.values()), [], [])
    for node in graph.nodes:
        if not node.is_tensor or is_random(node) or (node.op in LOOKUPS and refusal(node, node.type.device)):
            continue
        if all(operand in copies for operand in node.operands):
            copies[node] = node.with_operands(copies.__getitem__)
            part.nodes.append(copies[node])
        elif node.op in LOOKUPS and all(indices in copies for indices, _ in indices_of(node)):
            # Only a table's shape matters, so one value stands for all of it.
            others = {
                each: _operand(replace(each.type, strides=(0,) * len(each.shape)))
                for each in node.operands
                if each not in copies
            }
            part.inputs += others.values()
            part.nodes.append(node.with_operands((copies | others).__getitem__))
    part = portable(part, "cpu")
    generator = torch.Generator().manual_seed(0)
    try:
        return make_operands(KernelSpec("aten", part, (), ()), generator)[: len(arguments)]
    except (KernelError, RuntimeError, IndexError):  # None of its attempts suit, but one of ours may.
        return make_operands(KernelSpec("aten", Graph(part.inputs[: len(arguments)], [], []), (), ()), generator)


def _operand(tensor: TensorType) -> Node:
    """An input node. Complex and 8-bit floats, which torch cannot draw, are drawn as float32 and cast later."""
    is_odd = tensor.dtype.is_complex or (tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1)
    return Node("input", {"alignment": 0}, replace(tensor, dtype=torch.float32) if is_odd else tensor)


def _at_risk(graph: Graph, sizes_vary: bool) -> set[Node]:
    """The ops that raise on some values, where those differ between calls. With other sizes, any may be too large."""
    varying, found = {node for node in graph.inputs if node.args["role"] in ("argument", "state")}, set()
    if sizes_vary:
        varying |= {*graph.inputs, *(node for node in graph.nodes if not node.operands)}
    for node in graph.nodes:
        if not varying.isdisjoint(node.operands):
            varying.add(node)
            name = node.op.split(".")[:2][-1]
            if node.op in LOOKUPS and varying.isdisjoint(indices for indices, _ in indices_of(node)):
                continue
            if name in VALUE_CHECKED_OPS or (name in DIVISIONS and not node.dtype.is_floating_point):
                found.add(node)
    return found


def _run_screened(graph: Graph, inputs: Sequence[Tensor], at_risk: set[Node]) -> list[Tensor]:
    """Runs a graph, trying each risky op on the CPU first. There a bad value raises; on a GPU it ends the process."""
    nodes = iter(graph.nodes)

    def screen_and_call(op: str, args: dict[str, Any]) -> Any:
        if (node := next(nodes)) not in at_risk:
            return call(op, args)
        try:
            _try_on_cpu(node, args)
            return call(op, args)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            raise _RefusedError from error

    return run_graph(graph, inputs, screen_and_call)


def _try_on_cpu(node: Node, args: dict[str, Any]) -> None:
    values: dict[Node, Tensor] = {}
    for name, operands in node.args.items():
        pairs = zip(operands, args[name], strict=True) if isinstance(operands, list) else [(operands, args[name])]
        values |= {operand: tensor for operand, tensor in pairs if isinstance(operand, Node)}
    indices = indices_of(node) if node.op in LOOKUPS else []
    if indices and all(node.source is not each for each, _ in indices):  # A table is large, and only its shape matters.
        values[node.source] = torch.zeros((), dtype=node.source.dtype, device="cpu").expand(node.source.shape)
    call(node.op, map_operands(node.args, lambda operand: values[operand].cpu()))
    if node.op in SCATTERS and not refusal(node, node.type.device):
        [(index, dim)] = indices
        along = dim if len(index.shape) > 1 else 0
        if not (values[index] % node.shape[dim]).sort(along).values.diff(dim=along).all():
            raise ValueError("Which of two writes to one place wins is not defined.")
