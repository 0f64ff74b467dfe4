"""Canonicalises ATen's many view, copy and creation ops."""

import itertools

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import resized
from compiler.lowering.ops.lookups import indices_of
from compiler.lowering.ops.table import LOWERINGS
from compiler.passes.builder import Builder, Rewrite

RESHAPE, PERMUTE = "aten.reshape.default", "aten.permute.default"


def _as_reshape(build: Builder, node: Node) -> Node:
    return build.reshape(node.source, node.shape)


def _identity(build: Builder, node: Node) -> Node:
    return node.source


def _drop_if_same_shape(build: Builder, node: Node) -> Node | None:
    return node.source if node.shape == node.source.shape else None


def _join_reshapes(build: Builder, node: Node) -> Node | None:
    return build.reshape(node.source.source, node.shape) if node.source.op == RESHAPE else None


def _transpose(build: Builder, node: Node) -> Node:
    dims = list(range(len(node.shape)))
    if len(dims) > 1:
        first, second = node.args.get("dim0", 0), node.args.get("dim1", 1)
        dims[first], dims[second] = dims[second], dims[first]
    return build.permute(node.source, dims)


def _simplify_permute(build: Builder, node: Node) -> Node | None:
    dims = [dim % len(node.shape) for dim in node.args["dims"]]
    if dims == sorted(dims):
        return node.source
    if node.source.op == PERMUTE:
        return build.permute(node.source.source, [node.source.args["dims"][dim] for dim in dims])
    return None if dims == node.args["dims"] else build.permute(node.source, dims)


def _bounds(node: Node) -> tuple[int, int, int, int]:
    args, shape = node.args, node.source.shape
    covered = range(shape[args["dim"]])[args["start"] : args["end"] : args["step"]]
    return args["dim"] % len(shape), covered.start, covered.stop, covered.step


def _simplify_slice(build: Builder, node: Node) -> Node | None:
    bounds = _bounds(node)
    return None if list(bounds) == list(node.args.values())[1:] else build.slice(node.source, *bounds)


def _pick(build: Builder, source: Node, dim: int, index: int) -> Node:
    index %= source.shape[dim]
    return build.slice(source, dim, index, index + 1)


def _select(build: Builder, node: Node) -> Node:
    return build.reshape(_pick(build, node.source, node.args["dim"], node.args["index"]), node.shape)


def _split_part(build: Builder, node: Node) -> Node | None:
    whole, index = node.source, node.args["index"]
    if whole.op == "aten.unbind.int":
        return build.reshape(_pick(build, whole.source, whole.args["dim"], index), node.shape)
    if not whole.op.removeprefix("aten.").removeprefix("unsafe_").startswith("split"):
        return None
    assert isinstance(whole.result, tuple)
    dim = whole.args["dim"]
    starts = list(itertools.accumulate((part.shape[dim] for part in whole.result if part), initial=0))
    return build.slice(whole.source, dim, starts[index], starts[index + 1])


def _scatter(build: Builder, node: Node, part: Node, bounds: tuple[int, int, int, int]) -> Node:
    part = build.cast(part, node.dtype)
    if part.shape == node.shape or not part.type.numel:
        return part if part.type.numel else node.source
    return build.make("aten.slice_scatter.default", node.shape, node.dtype, node.source, part, *bounds)


def _simplify_slice_scatter(build: Builder, node: Node) -> Node | None:
    part, bounds = node.args["src"], _bounds(node)
    plain = part.dtype == node.dtype and part.shape != node.shape and part.type.numel
    return None if plain and list(bounds) == list(node.args.values())[2:] else _scatter(build, node, part, bounds)


def _select_scatter(build: Builder, node: Node) -> Node:
    dim = node.args["dim"] % len(node.shape)
    index = node.args["index"] % node.shape[dim]
    part = build.reshape(node.args["src"], resized(node.shape, dim, 1))
    return _scatter(build, node, part, (dim, index, index + 1, 1))


def _simplify_cat(build: Builder, node: Node) -> Node | None:
    pieces = [build.cast(piece, node.dtype) for piece in node.args["tensors"] if piece.type.numel]
    if len(pieces) == 1:
        return pieces[0]
    return None if pieces == node.args["tensors"] else build.cat(pieces, node.args["dim"])


def _simplify_roll(build: Builder, node: Node) -> Node | None:
    if not node.args["dims"]:
        flat = build.reshape(node.source, [node.type.numel])
        return build.reshape(build.make(node.op, flat.shape, node.dtype, flat, node.args["shifts"], [0]), node.shape)
    return None if any(node.args["shifts"]) else node.source


def _drop_empty_padding(build: Builder, node: Node) -> Node | None:
    return None if any(node.args["pad"]) else node.source


def _convert(build: Builder, node: Node) -> Node | None:
    source = node.args.get("src", node.args.get("value")) or node.source
    if source.type.device != node.type.device:
        if node.op == "aten._to_copy.default":
            return None
        source = build.moved(source, node.type.device)
    return build.expand(build.cast(source, node.dtype), node.shape)


def _masked_assignment(build: Builder, node: Node) -> Node | None:
    """Rewrites `x[mask] = number` as `where`. ATen would synchronise with the GPU to count the mask."""
    (mask, dim), *others = indices_of(node)
    value = node.args["values"]
    if others or node.args["accumulate"] or mask.dtype != torch.bool or value.type.numel != 1:
        return None
    if mask.type.device != node.type.device:
        return None
    mask = build.reshape(mask, [*mask.shape, *[1] * (len(node.shape) - dim - len(mask.shape))])
    return build.make("aten.where.self", node.shape, node.dtype, mask, build.reshape(value, []), node.source)


def _constant(value: int | None) -> Rewrite:
    """Rewrites an op as `full`. With None, the fill value is the op's own argument."""

    def rewrite(build: Builder, node: Node) -> Node:
        given = [node.args[name] for name in ("fill_value", "value", "s") if name in node.args]
        return build.full(node.type, given[0] if value is None else value)

    return rewrite


def _arange(build: Builder, node: Node) -> Node:
    where = {"dtype": node.dtype, "device": torch.device(node.type.device)}
    start, end = node.args.get("start", 0), node.args["end"]
    return build.make("aten.arange.start_step", node.shape, node.dtype, start, end, 1, **where)


def _drop_empty_result(build: Builder, node: Node) -> Node | None:
    is_empty = node.is_tensor and not node.type.numel and node.op != "aten.full.default"
    return build.full(node.type, 0) if is_empty else None


def _move_host_operands(build: Builder, node: Node) -> Node | None:
    """Copies CPU scalars and indices to the device, since eager lets them mix with GPU tensors."""
    if node.op not in LOWERINGS or node.type.device != build.device:
        return None
    mixed = any(operand.type.device != build.device for operand in node.operands)
    return build.add(node.with_operands(lambda operand: build.moved(operand, build.device))) if mixed else None


def _each(names: str, *rewrites: Rewrite) -> dict[str, list[Rewrite]]:
    return {f"aten.{name if '.' in name else name + '.default'}": list(rewrites) for name in names.split()}


VIEW_REWRITES: dict[str, list[Rewrite]] = {
    **_each("view _unsafe_view _reshape_alias unsqueeze squeeze squeeze.dim squeeze.dims", _as_reshape),
    **_each("clone alias detach lift_fresh lift_fresh_copy", _identity),
    **_each("reshape", _drop_if_same_shape, _join_reshapes),
    **_each("expand repeat", _drop_if_same_shape),
    **_each("t transpose.int", _transpose),
    **_each("permute", _simplify_permute),
    **_each("slice.Tensor", _drop_if_same_shape, _simplify_slice),
    **_each("select.int", _select),
    **_each("slice_scatter", _simplify_slice_scatter),
    **_each("select_scatter", _select_scatter),
    **_each("index_put", _masked_assignment),
    **_each("cat", _simplify_cat),
    **_each("roll", _simplify_roll),
    **_each("constant_pad_nd", _drop_empty_padding),
    **_each("_to_copy copy fill.Tensor", _convert),
    **_each("zeros zeros_like new_zeros zero", _constant(0)),
    **_each("empty.memory_format empty_like empty_strided empty_permuted new_empty new_empty_strided", _constant(0)),
    **_each("ones ones_like new_ones", _constant(1)),
    **_each("full_like new_full scalar_tensor fill.Scalar", _constant(None)),
    **_each("arange arange.start", _arange),
    "getitem": [_split_part],
    "*": [_drop_empty_result, _move_host_operands],
}
