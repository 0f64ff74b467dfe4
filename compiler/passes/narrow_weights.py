"""Finds the GEMMs that widen a quantized weight as they load it."""

from __future__ import annotations

from compiler.ir.graph import Node, sources_of
from compiler.ir.narrow_ops import UNPACK_INT4
from compiler.lowering.ops.table import PROJECTIONS, kind_of, refusal
from compiler.passes.phases import is_narrow

MOST_ROWS = 64  # With more, each block of rows would widen the weight again, so a kernel before it does that once.
_MOST_OPS = 24


def widening_ops(gemm: Node) -> list[Node]:
    """Those that lead from weights to its right operand, if one of the weights is narrow and it has few rows."""
    if gemm.op not in PROJECTIONS or gemm.shape[0] > MOST_ROWS:
        return []
    found = sources_of(gemm.operands[-1], _is_inlined)
    ops, leaves = [node for node in found if _is_inlined(node)], [node for node in found if not _is_inlined(node)]
    are_weights = all(node.op == "input" and node.args["role"] in ("weight", "constant") for node in leaves)
    has_codes = any(map(is_narrow, leaves)) or any(node.op == UNPACK_INT4 for node in ops)
    return ops if are_weights and has_codes and len(ops) <= _MOST_OPS else []


def _is_inlined(node: Node) -> bool:
    return kind_of(node) in ("view", "map", "pointwise") and not refusal(node, node.type.device)
