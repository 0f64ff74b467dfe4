"""Reductions and norms, written over one row. The reduction anchor decides how rows are walked."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import size_along
from compiler.lowering import functions as fn
from compiler.lowering.index import Position, flatten
from compiler.lowering.ops.rule import Lowering
from compiler.lowering.value import HALVES, Axis, Value, apply, typed, where

if TYPE_CHECKING:
    from compiler.lowering.evaluator import Site

REDUCE_OPS = ("sum", "max", "min", "argmax", "argmin")
LONGEST_TILE = 16_384
_FEW_RESULTS = 32


@dataclass(frozen=True)
class Row:
    """A reduction kernel's position in the tensor that it reduces."""

    position: Position
    shape: tuple[int, ...]
    dims: tuple[int, ...]
    """The reduced dimensions."""
    across: Axis
    """The axis that counts rows."""
    is_looped: bool = False
    """Whether the row is read in pieces, and so once for each reduction that depends on another."""

    @property
    def length(self) -> int:
        return size_along(self.shape, self.dims)

    @property
    def place(self) -> Value:
        """An element's number within its row."""
        return flatten([self.position[dim] for dim in self.dims], [self.shape[dim] for dim in self.dims]).value()

    def reduce(self, kind: str, value: Value) -> Value:
        """Reduces along the row. `max` and `min` skip NaN, as Triton's do."""
        return Value(kind, (value,), value.dtype, frozenset([self.across]), value.is_half, role=kind)

    def mean(self, value: Value) -> Value:
        return self.reduce("sum", value) / self.length

    def extreme(self, kind: str, value: Value) -> Value:
        if not value.dtype.is_floating_point:
            return self.reduce(kind, value.to(torch.promote_types(value.dtype, torch.int32))).to(value.dtype)
        return where(self.extreme("max", fn.is_nan(value)), math.nan, self.reduce(kind, value))

    def first_extreme(self, kind: str, value: Value) -> Value:
        if self.is_looped and value.dtype.is_floating_point and len(self.dims) == 1:
            return Value(f"arg{kind}", (value,), torch.int64, frozenset([self.across]), role=f"arg{kind}")
        found = value.equals(self.extreme(kind, value)) | fn.is_nan(value)
        return self.reduce("min", where(found, self.place.to(torch.int64), self.length))

    def scan(self, name: str, value: Value) -> Value:
        """`cumsum` or `cumprod`. The `where` broadcasts a value that is constant along the row."""
        return apply(f"tl.{name}({{0}}, 1)", where(self.place >= 0, value, 0)) if self.length > 1 else value


def _named_dims(node: Node) -> list[int]:
    rank, dims = len(node.source.shape), node.args.get("dim")
    if dims == [] and node.op.endswith(".dims"):  # To every other op, an empty list means all.
        return []
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


def normalized_dims(layer_norm: Node) -> list[int]:
    return list(range(len(layer_norm.source.shape)))[-len(layer_norm.args["normalized_shape"]) :]


def reduction(function: Callable[[Value, Row, Site], Value], *, converts: bool = True) -> Lowering:
    """A reduction's lowering. With `converts`, the source is first cast to the result's dtype, as for a sum."""

    def emit(site: Site) -> Value:
        node, row = site.node, site.row
        value = site.read(node.source, row.position, dtype=node.dtype if converts else None)
        result = function(value, row, site)
        return result if node.dtype in HALVES else result.to(node.dtype)

    return Lowering("reduction", emit, row_dims=_named_dims, is_step=lambda node: not node.dtype.is_floating_point)


def may_cancel(node: Node) -> bool:
    """Whether to accumulate in float64: a few float32 sums of mixed signs, whose errors do not average out."""
    is_square = node.source.op == "aten.pow.Tensor_Scalar" and node.source.args["exponent"] == 2
    return node.dtype == torch.float32 and node.type.numel < _FEW_RESULTS and not is_square


def _addend(x: Value, in_float64: bool) -> Value:
    if not x.dtype.is_floating_point:
        return x.to(torch.int64)
    return x.to(torch.float64) if in_float64 else x


def _scan(function: Callable[[Value, Row], Value]) -> Lowering:
    def refusal(node: Node) -> str | None:
        length = size_along(node.source.shape, _named_dims(node))
        return f"its rows have over {LONGEST_TILE} elements" if length > LONGEST_TILE else None

    lowering = reduction(lambda x, row, site: function(_addend(x, site.node.dtype == torch.float32), row))
    return replace(lowering, refusal=refusal, needs_whole_row=True)


def _product(x: Value, row: Row) -> Value:
    return row.reduce("sum", where(row.place.equals(row.length - 1), row.scan("cumprod", x), 0))


def degrees_of_freedom(variance: Node, length: int) -> float:
    correction = variance.args["correction"]
    return max(length - (1 if correction is None else correction), 0)


def _variance(x: Value, row: Row, site: Site) -> Value:
    centred = x - row.mean(x)  # Two passes: the mean of squares cancels when the mean is large.
    return row.reduce("sum", centred * centred) / degrees_of_freedom(site.node, row.length)


def _largest_magnitude(x: Value, row: Row) -> Value:
    """Without their signs, floats are ordered as their bits are, with NaN on top. So one reduction keeps a NaN."""
    bits = apply("{0}.to(tl.int32, bitcast=True)", typed(x), dtype=torch.int32) & torch.iinfo(torch.int32).max
    largest = apply("{0}.to(tl.float32, bitcast=True)", row.reduce("max", bits), dtype=torch.float32)
    return replace(largest, is_half=x.is_half)


def _vector_norm(x: Value, row: Row, site: Site) -> Value:
    order = site.node.args["ord"]
    if order == math.inf and x.dtype == torch.float32:
        return _largest_magnitude(x, row)
    if math.isinf(order):
        return row.extreme("max" if order > 0 else "min", fn.absolute(x))
    if order == 0:
        return row.reduce("sum", x.differs(0).to(x.dtype))
    return fn.power(row.reduce("sum", fn.power(fn.absolute(x), order)), 1 / order)


def _minus_max(x: Value, row: Row) -> Value:
    row_max, computed = row.reduce("max", x), x
    while computed.template == "{0}":
        computed = computed.args[0]
    if computed.template in ("{0} * {1}", "{0} / {1}"):
        # A GPU would fuse the multiply and subtract into an FMA, whose residue for a huge maximum overflows `exp`.
        return where(x.equals(row_max), row_max - row_max, x - row_max)
    return x - row_max


def _softmax(x: Value, row: Row, site: Site) -> Value:
    weights = fn.exp(_minus_max(x, row))
    return weights / row.reduce("sum", weights)


def _safe_softmax(x: Value, row: Row, site: Site) -> Value:
    return where(row.extreme("min", x.equals(-math.inf)), 0, _softmax(x, row, site))


def _log_softmax(x: Value, row: Row, site: Site) -> Value:
    shifted = _minus_max(x, row)
    return shifted - fn.log(row.reduce("sum", fn.exp(shifted)))


def _layer_norm(x: Value, row: Row, site: Site) -> Value:
    args = site.node.args
    centred = x - row.mean(x)
    result = centred * fn.rsqrt(row.mean(centred * centred) + args["eps"])
    result = result * site.operand(args["weight"]).to(x.dtype) if args["weight"] else result
    return result + site.operand(args["bias"]).to(x.dtype) if args["bias"] else result


_ANY = reduction(lambda x, row, site: row.extreme("max", x.to(torch.bool)), converts=False)
_ALL = reduction(lambda x, row, site: row.extreme("min", x.to(torch.bool)), converts=False)
_MAX = reduction(lambda x, row, site: row.extreme("max", x))
_MIN = reduction(lambda x, row, site: row.extreme("min", x))

REDUCTIONS: dict[str, Lowering] = {
    "aten.sum.dim_IntList": reduction(lambda x, row, site: row.reduce("sum", _addend(x, may_cancel(site.node)))),
    "aten.mean.dim": reduction(lambda x, row, site: row.mean(_addend(x, may_cancel(site.node)))),
    "aten.cumsum.default": _scan(lambda x, row: row.scan("cumsum", x)),
    "aten.cumprod.default": _scan(lambda x, row: row.scan("cumprod", x)),
    "aten.prod.default": _scan(_product),
    "aten.prod.dim_int": _scan(_product),
    "aten.amax.default": _MAX,
    "aten.amin.default": _MIN,
    "aten.argmax.default": reduction(lambda x, row, site: row.first_extreme("max", x), converts=False),
    "aten.argmin.default": reduction(lambda x, row, site: row.first_extreme("min", x), converts=False),
    "aten.any.default": _ANY,
    "aten.any.dim": _ANY,
    "aten.any.dims": _ANY,
    "aten.all.dims": _ALL,
    "aten.all.default": _ALL,
    "aten.all.dim": _ALL,
    "aten.var.correction": reduction(_variance),
    "aten.std.correction": reduction(lambda x, row, site: fn.sqrt(_variance(x, row, site))),
    "aten.linalg_vector_norm.default": reduction(_vector_norm),
    "aten._softmax.default": reduction(_softmax),
    "aten._safe_softmax.default": reduction(_safe_softmax),
    "aten._log_softmax.default": reduction(_log_softmax),
    "aten.layer_norm.default": replace(reduction(_layer_norm), row_dims=normalized_dims),
}
