"""Gives norms the form in which their statistics are read coalesced, by many programs."""

from compiler.ir.graph import Node
from compiler.ir.layout import collapsed
from compiler.lowering.ops.reductions import normalized_dims
from compiler.lowering.ops.table import refusal
from compiler.passes.builder import Builder, Rewrite
from compiler.passes.long_rows import long_rows
from compiler.passes.parts import BATCH_NORMS, batch_dims, moments, normalize


def unmerged(x: Node) -> tuple[Node, list[int]]:
    """A batch norm's input, and the dimensions that its statistics cover.

    Torch runs an instance norm as a batch norm of one sample with N * C channels. Channels-last data has no strides
    in that shape, so this gives the tensor that it was made from.
    """
    is_merged = x.op == "aten.reshape.default" and x.shape[0] == 1 and len(x.shape) > 2
    if is_merged and x.source.shape[2:] == x.shape[2:]:
        return x.source, list(range(2, len(x.shape)))
    return x, batch_dims(x)


def _instance_norm(build: Builder, part: Node) -> Node | None:
    norm, args = part.source, part.source.args
    if norm.op not in BATCH_NORMS or part.args["index"]:
        return None
    x, dims = unmerged(norm.source)
    if x is norm.source:
        return None
    per_instance = collapsed(x.shape, dims)
    if not args.get("training"):
        mean, variance = (build.reshape(args[name], per_instance) for name in ("running_mean", "running_var"))
    elif args.get("running_mean") is None:
        mean, variance = moments(build, x, dims)
    else:
        return None
    return build.reshape(normalize(build, x, mean, variance, per_instance, args), part.shape)


def _long_layer_norm(build: Builder, norm: Node) -> Node | None:
    x, dims = norm.source, normalized_dims(norm)
    if refusal(norm, build.device) or not long_rows(build, x, dims) or not build.switches.use("split_reduction"):
        return None
    return normalize(build, x, *moments(build, x, dims), norm.args["normalized_shape"], norm.args)


NORM_REWRITES: dict[str, list[Rewrite]] = {"getitem": [_instance_norm], "aten.layer_norm.default": [_long_layer_norm]}
