"""Runs a sum over a broadcast product, such as `(a[:, :, None] * b[None]).sum(1)`, as a GEMM."""

import torch

from compiler.ir.graph import Node
from compiler.ir.layout import size_along
from compiler.lowering.ops.table import refusal, row_dims
from compiler.lowering.value import HALVES
from compiler.passes.builder import Builder
from compiler.support.torch_private import fp32_precision

_SHORTEST_SIDE, _FEWEST_PRODUCTS = 16, 1 << 20
# A GEMM adds its terms in turn, where `sum` adds them as a tree. In float32 that shows beyond this many.
_LONGEST_FLOAT32_SUM, _SHORTEST_PIECE = 128, 32


def sum_as_gemm(build: Builder, node: Node) -> Node | None:
    product = node.source
    if product.op != "aten.mul.Tensor" or len(product.operands) != 2 or product.type.numel < _FEWEST_PRODUCTS:
        return None
    if any(each.dtype != node.dtype for each in (product, *product.operands)) or refusal(node, build.device):
        return None
    # torch's flag is for matmuls. It would let this one round to TF32, which the user's sum never does.
    if node.dtype not in HALVES and (node.dtype != torch.float32 or fp32_precision("cuda", "matmul") == "tf32"):
        return None
    shape, summed = product.shape, sorted(row_dims(node))
    left, right = (each.source if each.op == "aten.expand.default" else each for each in product.operands)
    left_shape, right_shape = ((1,) * (len(shape) - len(each.shape)) + each.shape for each in (left, right))
    if any(max(sizes) != size for size, *sizes in zip(shape, left_shape, right_shape, strict=True)):
        return None
    if any(left_shape[dim] != right_shape[dim] for dim in summed):
        return None
    kept = [dim for dim in range(len(shape)) if dim not in summed]
    batch = [dim for dim in kept if left_shape[dim] == right_shape[dim]]
    rows = [dim for dim in kept if left_shape[dim] > right_shape[dim]]
    columns = [dim for dim in kept if left_shape[dim] < right_shape[dim]]
    count, m, n, k = (size_along(shape, dims) for dims in (batch, rows, columns, summed))
    piece = _piece_length(k, node.dtype)
    if min(m, n, k) < _SHORTEST_SIDE or piece < min(k, _SHORTEST_PIECE) or not build.switches.use("sum_as_gemm"):
        return None

    def matrices(operand: Node, full_shape: tuple[int, ...], own: list[int], other: list[int]) -> Node:
        ordered = build.permute(build.reshape(operand, full_shape), [*batch, *own, *other, *summed])
        pieces = build.permute(build.reshape(ordered, [count, size_along(shape, own), k // piece, piece]), (0, 2, 1, 3))
        return build.reshape(pieces, [count * k // piece, size_along(shape, own), piece])

    left, right = matrices(left, left_shape, rows, columns), matrices(right, right_shape, columns, rows)
    result = _multiply(build, left, build.permute(right, (0, 2, 1)))
    if piece < k:
        result = build.reduce(node.op, build.reshape(result, [count, k // piece, m, n]), [1])
    order = [*batch, *rows, *columns]
    result = build.permute(build.reshape(result, [shape[dim] for dim in order]), [order.index(dim) for dim in kept])
    return build.reshape(result, node.shape)


def _piece_length(k: int, dtype: torch.dtype) -> int:
    """How many terms one GEMM may add. The pieces' results are then added as a tree."""
    return k if dtype in HALVES else max(size for size in range(1, _LONGEST_FLOAT32_SUM + 1) if k % size == 0)


def _multiply(build: Builder, left: Node, right: Node) -> Node:
    shape = (*left.shape[:2], right.shape[2])
    if shape[0] > 1:
        return build.make("aten.bmm.default", shape, left.dtype, left, right)
    operands = [build.reshape(operand, operand.shape[1:]) for operand in (left, right)]
    return build.make("aten.mm.default", shape[1:], left.dtype, *operands)
