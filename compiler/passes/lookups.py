"""Rewrites embedding bags and cuDNN's `grid_sample` as ops that lower and fuse."""

from compiler.ir.graph import Node
from compiler.lowering.ops.lookups import EMBEDDING_BAG
from compiler.lowering.ops.sampling import BILINEAR, GRID_SAMPLE, ZEROS
from compiler.passes.builder import Builder, Rewrite

_BAGS = ("aten._embedding_bag.default", "aten._embedding_bag_forward_only.default")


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
