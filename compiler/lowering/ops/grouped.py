"""The grouped GEMM of a mixture of experts: each run of rows is multiplied by a matrix of its own."""

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import ALIGNMENT
from compiler.lowering.ops.rule import Lowering
from compiler.lowering.value import HALVES

GROUPED_MM, _ANY_GROUPED_MM = "aten._grouped_mm.default", "nbtune.grouped_mm.default"
_MOST_GROUPS = 2048  # Each program reads where all of them end.


def _refusal(node: Node) -> str | None:
    rows, matrices = node.args["self"], node.args["mat2"]
    if (len(rows.shape), len(matrices.shape)) != (2, 3) or node.args.get("bias") or matrices.shape[0] > _MOST_GROUPS:
        return f"only runs of rows, in at most {_MOST_GROUPS} groups and with no bias, have a kernel"
    if node.op == _ANY_GROUPED_MM:
        return None if node.dtype in (*HALVES, torch.float32) else f"GEMMs in {node.dtype} are left to the library"
    if node.dtype not in HALVES or not rows.dtype == matrices.dtype == node.dtype:
        return "only 16-bit grouped GEMMs have a kernel"
    # ATen, which checks the kernel, would refuse such operands in the layouts that we give them.
    return "its rows are unaligned" if any(size * 2 % ALIGNMENT for size in matrices.shape[1:]) else None


GROUPED = dict.fromkeys((GROUPED_MM, _ANY_GROUPED_MM), Lowering("grouped", refusal=_refusal))
