"""The slices of a cat's buffer that cuBLAS can write itself, with no kernel to copy its result there."""

from compiler.fusion.spec import KernelSpec
from compiler.ir.graph import TensorType
from compiler.ir.layout import ALIGNMENT
from compiler.ir.narrow_ops import has_library_kernel

_MOST_BLOCKS = 4
_FLOPS_PER_CALL = 2e9  # Below this, a further call costs more than the copy that it saves.


def row_blocks(spec: KernelSpec) -> TensorType | None:
    """A bare GEMM's output as a few matrices that lie apart, one for each call. None if it is not that."""
    gemm, (node, *others), output = spec.anchors[0], spec.graph.outputs, spec.outputs[0]
    is_bare = node is gemm or (node.op == "aten.reshape.default" and node.source is gemm)
    if spec.kind != "matmul" or len(spec.anchors) > 1 or len(gemm.shape) != 2 or others or not is_bare:
        return None
    if spec.multiplies_codes and not has_library_kernel(gemm.operands[-1].dtype, gemm.dtype):
        return None
    if len(output.shape) not in (2, 3) or output.extent == output.numel:
        return None
    (count, rows, columns), (step, row_step, column_step) = (1, *output.shape)[-3:], (0, *output.strides)[-3:]
    if columns != gemm.shape[1] or column_step != 1 or columns * output.dtype.itemsize % ALIGNMENT:
        return None
    if spec.multiplies_codes and rows * gemm.args["row_scales"].dtype.itemsize % ALIGNMENT:
        return None
    # torch fuses a bias only into a result without gaps.
    has_rows = row_step == columns or (row_step > columns and gemm.op == "aten.mm.default")
    if not has_rows or count > _MOST_BLOCKS or spec.flops < (count - 1) * _FLOPS_PER_CALL:
        return None
    return TensorType((count, rows, columns), (step, row_step, 1), output.dtype, output.device)
