"""Ops whose indices are data: gathers, and scatters of a few slices."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from compiler.ir.graph import Node
from compiler.lowering.index import ZERO, Position, broadcast, replaced
from compiler.lowering.memory import Guard
from compiler.lowering.ops.rule import Lowering
from compiler.lowering.value import Value, constant, where

if TYPE_CHECKING:
    from compiler.lowering.evaluator import Site

EMBEDDING_BAG = "nbtune.embedding_bag"
_COST = 8
_MOST_WRITES = 16  # Each element is compared with every index of a scatter.


def indices_of(node: Node) -> list[tuple[Node, int]]:
    """A lookup's tensors of indices, each with the dimension of the source that it indexes."""
    if node.op in ("aten.embedding.default", EMBEDDING_BAG):
        return [(node.args["indices"], 0)]
    if "index" in node.args:
        return [(node.args["index"], node.args["dim"])]
    return [(indices, dim) for dim, indices in enumerate(node.args["indices"]) if indices]


def _embedding(site: Site) -> Value:
    table = site.node.args["weight"]
    row = site.lookup(site.node.args["indices"], site.position[:-1], table.shape[0])
    return site.read(table, (row, site.position[-1]))


def _gather(site: Site) -> Value:
    """Also `index_select`, whose indices lie along `dim` alone."""
    source, dim, indices = (site.node.args[name] for name in ("self", "dim", "index"))
    at = site.position if len(indices.shape) == len(site.position) else (site.position[dim],)[: len(indices.shape)]
    return site.read(source, replaced(site.position, dim, site.lookup(indices, at, source.shape[dim])))


def indexed_dims(node: Node) -> tuple[list[int], int]:
    """Of `index` or `index_put`, and where the indices' own dimensions go. Apart, they move to the front."""
    dims = [dim for _, dim in indices_of(node)]
    return dims, dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0


def indexed_position(site: Site) -> Position:
    """Where `index` reads its source, or `index_put` writes it."""
    node, position = site.node, site.position
    (dims, first), indices = indexed_dims(node), node.args["indices"]
    end = first + len(position) - len(node.source.shape) + len(dims)
    shared, plain = position[first:end], iter(position[:first] + position[end:])
    return tuple(
        site.lookup(indices[dim], broadcast(shared, indices[dim].shape), size, wrap=True)
        if dim in dims
        else next(plain, ZERO)
        for dim, size in enumerate(node.source.shape)
    )


def _index(site: Site) -> Value:
    return site.read(site.node.source, indexed_position(site))


def _scatter(site: Site) -> Value:
    """A scatter written as a gather: each element searches the indices for the last write to it."""
    node, position = site.node, site.position
    [(indices, dim)] = indices_of(node)
    is_elementwise = len(indices.shape) > 1
    count, write = indices.shape[dim if is_elementwise else 0], constant(0, torch.int32)
    for number in range(count):
        at: Position = replaced(position, dim, ZERO + number) if is_elementwise else (ZERO + number,)
        target = site.lookup(indices, at, node.shape[dim], wrap="indices" in node.args)
        write = where(target.value().equals(position[dim].value()), number + 1, write)
    guard = Guard(site.index(write, count + 1) - 1, count)
    values = next(node.args[name] for name in ("source", "src", "values", "value") if name in node.args)
    if isinstance(values, Node):
        values = site.read(values, broadcast(replaced(position, dim, guard.index), values.shape), [guard])
    return where(write > 0, values, site.read(node.source, position))


def _scatter_refusal(node: Node) -> str | None:
    (indices, dim), *others = indices_of(node)
    if others or node.args.get("accumulate") or indices.dtype not in (torch.int32, torch.int64):
        return "it adds up, or is indexed by a mask or by several tensors"
    shape = list(node.shape)
    if not shape or not indices.shape or any(len(operand.shape) > len(shape) for operand in node.operands):
        return "its operands differ in rank"
    is_elementwise = node.op.startswith("aten.scatter")
    shape[dim] = count = indices.shape[dim if is_elementwise else 0]
    if list(indices.shape) != (shape if is_elementwise else [count]):
        return "its indices are not one for each slice"
    return f"it writes over {_MOST_WRITES} slices" if count > _MOST_WRITES else None


def _needs_dimensions(node: Node) -> str | None:
    return None if node.source.shape else "its source has no dimensions"


def _no_masks(node: Node) -> str | None:
    masked = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in node.args["indices"])
    return "it is indexed by a mask" if masked else None


SCATTERS = ("aten.index_copy.default", "aten.index_put.default", "aten.scatter.src", "aten.scatter.value")

LOOKUPS: dict[str, Lowering] = {
    "aten.embedding.default": Lowering("map", _embedding, cost=_COST),
    EMBEDDING_BAG: Lowering("bags"),
    "aten.gather.default": Lowering("map", _gather, _needs_dimensions, cost=_COST),
    "aten.index_select.default": Lowering("map", _gather, _needs_dimensions, cost=_COST),
    "aten.index.Tensor": Lowering("map", _index, _no_masks, cost=_COST),
    **dict.fromkeys(SCATTERS, Lowering("map", _scatter, _scatter_refusal, cost=4 * _COST)),
}
