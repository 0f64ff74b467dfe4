"""Honours `torch.utils.checkpoint`, which the tracer only leaves tags for."""

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from compiler.capture.fx_graphs import producer_of
from compiler.capture.fx_import import recall
from compiler.support.errors import UnsupportedGraphError

_WRITES = (
    "a checkpoint writes to a tensor, as a batch norm in train mode does, and eager writes again when it recomputes"
)
_RECOMPUTED = (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def recompute_checkpointed(graph: fx.Graph) -> None:
    """Give the backward pass its own copy of what it reads from within a checkpoint, just before its first use."""
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    if any(_region(write.all_input_nodes[-1]) is not None for write in writes):
        raise UnsupportedGraphError(_WRITES)
    nodes = list(graph.nodes)
    place = {node: number for number, node in enumerate(nodes)}
    inner = {node for node in nodes if _is_inner(node)}
    copies: dict[fx.Node, fx.Node] = {}
    for reader in filter(_is_backward, nodes):
        wanted = [node for node in reader.all_input_nodes if node in inner]
        missing, pending = set(), list(wanted)
        while pending:
            if (node := pending.pop()) not in copies and node not in missing:
                missing.add(node)
                pending += node.all_input_nodes if node in inner else ()
        with graph.inserting_before(reader):
            for node in sorted(missing, key=place.__getitem__):
                copies[node] = graph.node_copy(node, copies.__getitem__) if node in inner else _recalled(node)
        for node in wanted:
            reader.replace_input_with(node, copies[node])


def _recalled(node: fx.Node) -> fx.Node:
    if node.op == "get_attr" or not isinstance(node.meta.get("val"), torch.Tensor):
        return node
    recalled = node.graph.call_function(recall, (node,))
    recalled.meta = dict(node.meta)
    return recalled


def _is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _region(node: fx.Node) -> int | None:
    return producer_of(node).meta.get("ac_graph_id")


def _is_inner(node: fx.Node) -> bool:
    """What a checkpoint returns is kept, and so is a random draw."""
    producer = producer_of(node)
    if _is_backward(node) or producer.op != "call_function" or producer.meta.get("recompute") not in _RECOMPUTED:
        return False
    is_random = torch.Tag.nondeterministic_seeded in getattr(producer.target, "tags", ())
    return not is_random and all(_is_backward(user) or _region(user) == _region(node) for user in node.users)
