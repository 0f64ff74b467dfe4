"""Scatters as kernels of their own, which walk the updates and touch nothing else of their base."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import resized
from compiler.lowering.index import Position, replaced
from compiler.lowering.ops.lookups import LOOKUPS, SCATTERS, indexed_dims, indexed_position, indices_of
from compiler.lowering.ops.rule import Lowering
from compiler.lowering.value import HALVES, Value, constant

if TYPE_CHECKING:
    from compiler.lowering.evaluator import Site

SLICE_SCATTER = "aten.slice_scatter.default"
_INDEX_PUT = "aten.index_put.default"
_ADDS = ("aten.scatter_add.default", "aten.index_add.default")
_ATOMIC_TYPES = (*HALVES, torch.float32, torch.float64, torch.int32, torch.int64)


def is_scatter(node: Node) -> bool:
    return node.op in SCATTER_ROWS or node.op == SLICE_SCATTER


def needs_own_kernel(node: Node) -> bool:
    """Whether it is a scatter that cannot be written as a gather, and so inlined into its readers."""
    return node.op in _ADDS or (node.op in SCATTERS and LOOKUPS[node.op].refusal(node) is not None)


def accumulates(node: Node) -> bool:
    return node.op in _ADDS or bool(node.args.get("accumulate"))


def must_keep_order(node: Node) -> bool:
    """Whether torch is asked to be deterministic, and the result could depend on which write comes first."""
    commutes = node.op == SLICE_SCATTER or (accumulates(node) and not node.dtype.is_floating_point)
    return torch.are_deterministic_algorithms_enabled() and not commutes


def update_shape(node: Node) -> tuple[int, ...]:
    """The space that its kernel walks, with one position for each write."""
    if node.op == SLICE_SCATTER:
        return _updates(node).shape
    if node.op == _INDEX_PUT:
        dims, first = indexed_dims(node)
        plain = [size for dim, size in enumerate(node.shape) if dim not in dims]
        shared = torch.broadcast_shapes(*(indices.shape for indices, _ in indices_of(node)))
        return (*plain[:first], *shared, *plain[first:])
    [(indices, dim)] = indices_of(node)
    return indices.shape if _is_elementwise(node) else tuple(resized(node.shape, dim, indices.type.numel))


def target(site: Site) -> Position:
    """Where in the base the update at the site's position goes."""
    node, position = site.node, site.position
    if node.op == SLICE_SCATTER:
        dim = node.args["dim"]
        return replaced(position, dim, position[dim] * node.args["step"] + node.args["start"])
    if node.op != _INDEX_PUT:
        [(indices, dim)] = indices_of(node)
        at = position if _is_elementwise(node) else (position[dim],)[: len(indices.shape)]
        return replaced(position, dim, site.lookup(indices, at, node.shape[dim]))
    return indexed_position(site)


def update(site: Site) -> Value:
    """What is written or added for the site's position."""
    node = site.node
    if "value" in node.args:
        return constant(node.args["value"], node.dtype)
    return site.operand(_updates(node)) * node.args.get("alpha", 1)


def _updates(node: Node) -> Node:
    updates: Node = next(node.args[name] for name in ("source", "src", "values") if name in node.args)
    return updates


def _is_elementwise(node: Node) -> bool:
    return node.op.startswith("aten.scatter")


def _shapes_fit(node: Node) -> bool:
    """Tracing does not check all that eager does, and a kernel must not reach past a tensor's end."""
    shape = update_shape(node)
    given = shape if "value" in node.args else _updates(node).shape
    if node.op == _INDEX_PUT:
        pairs = zip(reversed(given), reversed(shape), strict=False)
        return len(given) <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)
    [(indices, dim)] = indices_of(node)
    if not _is_elementwise(node):
        return len(indices.shape) <= 1 and given == shape
    if not len(shape) == len(given) == len(node.shape):
        return False
    limits = map(min, given, resized(node.shape, dim, shape[dim]))
    return all(size <= limit for size, limit in zip(shape, limits, strict=True))


def _refusal(node: Node) -> str | None:
    if not needs_own_kernel(node):
        return None
    if any(indices.dtype not in (torch.int32, torch.int64) for indices, _ in indices_of(node)):
        return "it is indexed by a mask"
    if not node.shape or not _shapes_fit(node) or ("value" not in node.args and _updates(node).dtype != node.dtype):
        return "its operands differ in shape or dtype"
    if accumulates(node) and node.dtype not in _ATOMIC_TYPES:
        return f"there is no atomic addition for {node.dtype}"
    if node.args.get("accumulate") and node.dtype in HALVES:
        return "torch adds these up in float32, and atomic additions would round each time"
    return "deterministic algorithms are asked for" if must_keep_order(node) else None


SCATTER_ROWS: dict[str, Lowering] = {
    **{op: replace(LOOKUPS[op], refusal=_refusal) for op in SCATTERS},
    **dict.fromkeys(_ADDS, Lowering("map", refusal=_refusal)),
}
