"""Rewrites `sort`, `topk`, embedding bags and cuDNN's `grid_sample` as ops that lower and fuse."""

import torch

from compiler.ir.graph import Graph, Node
from compiler.lowering.ops.lookups import EMBEDDING_BAG
from compiler.lowering.ops.sampling import BILINEAR, GRID_SAMPLE, ZEROS
from compiler.lowering.ops.sorting import ARGSORT, LONGEST_SORT, SORTED_TYPES
from compiler.passes.builder import Builder, Rewrite

_SORTS = ("aten.sort.default", "aten.sort.stable", "aten.topk.default")
_BAGS = ("aten._embedding_bag.default", "aten._embedding_bag_forward_only.default")


def lower_sorts(graph: Graph) -> dict[Node, Rewrite]:
    """Our sort is stable. Where eager's is not, it serves only if the indices, which would show that, are unused."""
    sorts = [node for node in graph.nodes if node.op in _SORTS and node.args.get("sorted", True)]
    users = graph.users() if sorts else {}
    alike = [node for node in sorts if node.args.get("stable") or not any(part.args["index"] for part in users[node])]
    return {part: _sorted_part for node in alike for part in users[node]}


def _sorted_part(build: Builder, part: Node) -> Node | None:
    x, args = part.source.source, part.source.args
    if not x.shape or x.shape[args["dim"]] > LONGEST_SORT or x.dtype not in SORTED_TYPES:
        return None
    if x.type.device != build.device or not build.switches.use("short_sorts"):
        return None
    dim = args["dim"] % len(x.shape)
    settings = {"dim": dim, "descending": args.get("descending", args.get("largest")), "count": part.shape[dim]}
    order = build.make(ARGSORT, x.shape, torch.int16, source=x, **settings)
    indices = build.cast(build.slice(order, dim, 0, part.shape[dim]), torch.int64)
    return indices if part.args["index"] else build.make("aten.gather.default", part.shape, x.dtype, x, dim, indices)


def _embedding_bag(build: Builder, part: Node) -> Node | None:
    bag = part.source
    names = ("weight", "indices", "offsets", "mode", "per_sample_weights", "include_last_offset", "padding_idx")
    if bag.op not in _BAGS or part.args["index"] or len(bag.args["indices"].shape) != 1:
        return None
    return build.make(EMBEDDING_BAG, part.shape, part.dtype, **{name: bag.args[name] for name in names})


def _cudnn_grid_sample(build: Builder, node: Node) -> Node:
    return build.make(GRID_SAMPLE, node.shape, node.dtype, node.source, node.args["grid"], BILINEAR, ZEROS, True)


LOOKUP_REWRITES: dict[str, list[Rewrite]] = {"aten.cudnn_grid_sampler.default": [_cudnn_grid_sample]}
BAG_REWRITES: dict[str, list[Rewrite]] = {"getitem": [_embedding_bag]}
"""For inference only. A gradient needs the other results of ATen's op, which would then run as well."""
