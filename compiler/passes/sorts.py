"""Rewrites `sort`, `topk` and `histc`, with which a mixture of experts routes its tokens, as ops that lower."""

import torch

from compiler.ir.graph import Node
from compiler.ir.sort_ops import BY_BITS, LEADERS, RANKS, STABLE
from compiler.lowering.ops.sorting import SORTS, TOPK, order_of, sort_refusal
from compiler.passes.builder import Builder, Rewrite

_MOST_COMPARISONS = 1 << 24  # Each bin looks at every element. Up to here, float32 also counts exactly.


def _sorted_part(build: Builder, part: Node) -> Node | None:
    sort = part.source
    if sort.op not in SORTS or sort.source.type.device != build.device or sort_refusal(sort):
        return None
    if not build.switches.use("short_sorts"):
        return None
    x, args, order = sort.source, sort.args, order_of(sort)
    dim, descending = args["dim"] % len(x.shape), args["largest" if sort.op == TOPK else "descending"]
    if order in (STABLE, BY_BITS):
        indices = _by_ranks(build, x, dim, descending, bool(args.get("stable")), order)
    else:
        settings = {"dim": dim, "count": part.shape[dim], "descending": descending, "order": order}
        leaders = build.make(LEADERS, x.shape, torch.int16, source=x, **settings)
        indices = build.cast(build.slice(leaders, dim, 0, part.shape[dim]), torch.int64)
    return indices if part.args["index"] else build.make("aten.gather.default", part.shape, x.dtype, x, dim, indices)


def _by_ranks(build: Builder, x: Node, dim: int, descending: bool, stable: bool, order: str) -> Node:
    """Each element's position is written to its rank."""
    outer, (length, *inner) = x.shape[:dim], x.shape[dim:]
    pairs = build.expand(build.reshape(x, [*outer, 1, length, *inner]), [*outer, length, length, *inner])
    settings = {"dim": dim + 1, "descending": descending, "stable": stable, "order": order}
    ranks = build.cast(build.make(RANKS, x.shape, torch.int32, source=pairs, **settings), torch.int64)
    places = build.expand(build.reshape(build.arange(length, build.device), [length, *[1] * len(inner)]), x.shape)
    return build.make("aten.scatter.src", x.shape, torch.int64, build.full(ranks.type, 0), dim, ranks, places)


def _histogram(build: Builder, node: Node) -> Node | None:
    """Counts by comparing, where the bounds are given as whole numbers."""
    x, (bins, low, high) = node.source, (node.args[name] for name in ("bins", "min", "max"))
    if not all(abs(bound) <= 1 << 23 and bound == int(bound) for bound in (low, high)) or low >= high:
        return None
    if x.dtype not in (torch.float32, torch.int32, torch.int64) or x.type.device != build.device:
        return None
    if not 0 < bins * x.type.numel <= _MOST_COMPARISONS:
        return None
    low, high, shape = int(low), int(high), [bins, x.type.numel]
    x = build.cast(build.reshape(x, shape[1:]), x.dtype if x.dtype.is_floating_point else torch.int64)

    scaled = build.binary("mul", build.binary("sub", x, low), bins)
    # By a tensor, since torch would multiply by a number's reciprocal.
    operands = (scaled, build.full(x.type, high - low))
    place = build.make("aten.div.Tensor_mode", x.shape, x.dtype, *operands, rounding_mode="trunc")
    place = build.make("aten.clamp_max.default", x.shape, x.dtype, place, bins - 1)
    each = build.reshape(build.cast(build.arange(bins, build.device), x.dtype), [bins, 1])
    hits = build.make("aten.eq.Tensor", shape, torch.bool, each, place)
    is_in_range = build.binary("bitwise_and", build.compare("ge", x, low), build.compare("le", x, high))
    hits = build.binary("bitwise_and", hits, is_in_range)
    return build.cast(build.make("aten.sum.dim_IntList", [bins], torch.int64, hits, [1]), node.dtype)


SORT_REWRITES: dict[str, list[Rewrite]] = {"getitem": [_sorted_part], "aten.histc.default": [_histogram]}
"""For inference only."""
