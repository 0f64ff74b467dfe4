"""Ops on narrow numbers. A file may hold them, so their operands are not taken on trust."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from compiler.ir.graph import Node
from compiler.ir.narrow_ops import GROUP, GROUP_WORDS, INT4_ZERO, NARROW, NIBBLES, SCALED_MM, UNPACK_INT4
from compiler.lowering import functions as fn
from compiler.lowering.ops.rule import Lowering
from compiler.lowering.value import FLOAT8, HALVES, Value, apply

if TYPE_CHECKING:
    from compiler.lowering.evaluator import Site

_FLOATS, _CODES = (*HALVES, torch.float32), (FLOAT8, torch.int8)
_MISFIT = "its operands do not fit its kernel"


def _narrow(site: Site) -> Value:
    node, source = site.node, site.node.source
    # In a finer type than bfloat16, a rough GELU would change more codes than eager's own rounding does.
    if node.dtype == FLOAT8 and source.op == "aten.gelu.default" and source.dtype == torch.bfloat16:
        value = fn.rough_gelu(site.operand(source.source, torch.float32), source.args["approximate"])
    else:
        value = site.operand(source, torch.float32)
    scaled = value * site.operand(node.args["factors"], torch.float32)
    if node.dtype == FLOAT8:
        return apply("{0}.to(tl.float8e4nv)", scaled, dtype=FLOAT8)
    return fn.rounding("rint")(scaled).to(torch.int32).to(torch.int8)


def _unpack_int4(site: Site) -> Value:
    (row, column), args = site.position, site.node.args
    word = site.read(args["words"], (row, column // GROUP * GROUP_WORDS + column % GROUP_WORDS))
    nibble = column // GROUP_WORDS % NIBBLES
    code = apply("{0} >> {1}", word, (nibble * 4).value().to(torch.int32)) & 15
    return (code - INT4_ZERO).to(torch.float32) * site.read(args["scales"], (row, column // GROUP))


def _narrow_refusal(node: Node) -> str | None:
    return None if node.dtype in _CODES and node.source.dtype in _FLOATS else _MISFIT


def _unpack_refusal(node: Node) -> str | None:
    (words, scales), shape = node.operands, node.shape
    has_types = (words.dtype, scales.dtype) == (torch.int32, torch.float32) and node.dtype in _FLOATS
    has_shapes = len(shape) == 2 and scales.shape == (shape[0], shape[1] / GROUP)
    return None if has_types and has_shapes and words.shape == (shape[0], shape[1] // NIBBLES) else _MISFIT


def _product_refusal(node: Node) -> str | None:
    *columns, rows, left, right = node.operands
    has_types = left.dtype == right.dtype in _CODES and node.dtype in _FLOATS
    has_types = has_types and rows.dtype == columns[-1].dtype == torch.float32
    has_shapes = rows.shape == (node.shape[0], 1) and all(each.shape == node.shape[1:] for each in columns)
    return None if has_types and has_shapes else _MISFIT


NARROW_OPS = {
    NARROW: Lowering("pointwise", _narrow, _narrow_refusal, is_step=lambda node: node.dtype != FLOAT8, cost=2),
    UNPACK_INT4: Lowering("map", _unpack_int4, _unpack_refusal, cost=6),
    SCALED_MM: Lowering("matmul", refusal=_product_refusal),
}
