"""The op table: which ops become generated code, and why the others do not."""

import torch

from compiler.ir.graph import Node
from compiler.lowering.ops.grouped import GROUPED
from compiler.lowering.ops.lookups import LOOKUPS
from compiler.lowering.ops.maps import MAPS
from compiler.lowering.ops.narrow import NARROW_OPS
from compiler.lowering.ops.pointwise import POINTWISE
from compiler.lowering.ops.reductions import REDUCTIONS
from compiler.lowering.ops.rule import Lowering
from compiler.lowering.ops.sampling import SAMPLING
from compiler.lowering.ops.scatters import SCATTER_ROWS
from compiler.lowering.ops.sorting import SORTING, SORTS, sort_refusal
from compiler.lowering.ops.transposed import transposed_refusal
from compiler.lowering.ops.windows import WINDOWS
from compiler.lowering.value import FLOAT8, HALVES, TRITON_TYPES

ATTENTION, CONVOLUTION = "nbtune.attention.default", "aten.convolution.default"
PROJECTIONS = ("aten.mm.default", "aten.addmm.default")
LARGEST_HEAD = 512


def _gemm_refusal(node: Node) -> str | None:
    if node.dtype not in (*HALVES, torch.float32):
        return f"GEMMs in {node.dtype} are left to the library"
    return transposed_refusal(node) if node.args.get("transposed") else None


def _attention_refusal(node: Node) -> str | None:
    query, key, value = (node.args[name] for name in ("query", "key", "value"))
    if max(query.shape[-1], value.shape[-1]) > LARGEST_HEAD:
        return f"heads wider than {LARGEST_HEAD} are left to the library"
    if any(len(tensor.shape) != len(node.shape) for tensor in (query, key, value)):
        return "its operands differ in rank"
    return _gemm_refusal(node)


LOWERINGS: dict[str, Lowering] = {
    **POINTWISE,
    **MAPS,
    **LOOKUPS,
    **SCATTER_ROWS,
    **WINDOWS,
    **SAMPLING,
    **REDUCTIONS,
    **GROUPED,
    **NARROW_OPS,
    **SORTING,
    "aten.mm.default": Lowering("matmul", refusal=_gemm_refusal),
    "aten.bmm.default": Lowering("matmul", refusal=_gemm_refusal),
    "aten.addmm.default": Lowering("matmul", refusal=_gemm_refusal),
    CONVOLUTION: Lowering("convolution", refusal=_gemm_refusal),
    ATTENTION: Lowering("attention", refusal=_attention_refusal),
}


def refusal(node: Node, device: str) -> str | None:
    """Why a node runs in ATen in a plan for this kind of device, or None if it has a lowering."""
    if node.op in SORTS:  # What has a kernel has been rewritten.
        return sort_refusal(node) or "its kernel needs `short_sorts`, inference, and the plan's own device"
    if node.op not in LOWERINGS:
        return "nbtune has no kernel for this op"
    takes_float8 = node.op == "nbtune.cast" or node.op in NARROW_OPS or kind_of(node) == "view"
    for tensor in (node.type, *(operand.type for operand in node.operands)):
        if tensor.dtype not in TRITON_TYPES or (tensor.dtype == FLOAT8 and not takes_float8):
            return f"nbtune has no kernels for {tensor.dtype}"
        if tensor.device != device:
            return f"it uses a tensor on the {tensor.device} device"
        if not tensor.numel:
            return "it uses an empty tensor"
    return LOWERINGS[node.op].refusal(node)


def kind_of(node: Node) -> str | None:
    lowering = LOWERINGS.get(node.op)
    return lowering.kind if lowering else None


def is_trivial(node: Node) -> bool:
    """Whether a reader may as well compute it again from its one operand."""
    return len(node.operands) == 1 and (LOWERINGS[node.op].cost == 0 or node.op == "aten.pow.Tensor_Scalar")


def row_dims(reduction: Node) -> list[int]:
    """The dimensions of a reduction's source that make up a row."""
    find = LOWERINGS[reduction.op].row_dims
    assert find is not None
    return find(reduction)
