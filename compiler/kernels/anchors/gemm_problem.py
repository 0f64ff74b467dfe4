"""Matmuls and convolutions as one problem: `batch` GEMMs of an m by k and a k by n matrix."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.fusion.spec import KernelSpec
from compiler.ir.graph import Node
from compiler.ir.layout import memory_order
from compiler.lowering.index import Index, Position, along, unflatten, weighted_sum
from compiler.lowering.memory import Guards
from compiler.lowering.ops.windows import tap_guards
from compiler.lowering.value import HALVES, Axis

_LARGE_GEMM_FLOPS = 2e10


def is_large_gemm(spec: KernelSpec) -> bool:
    """Whether it is a 16-bit matmul so long that only the main loop's rate matters. There cuBLAS is at its best."""
    return spec.kind == "matmul" and spec.anchors[0].dtype in HALVES and spec.flops >= _LARGE_GEMM_FLOPS


@dataclass(frozen=True)
class Access:
    """Where an element of one of the two matrices lies."""

    operand: Node
    offset: Index
    guards: Guards = ()

    @staticmethod
    def at(operand: Node, position: Position, guards: Guards = ()) -> Access:
        return Access(operand, weighted_sum(position, operand.type.strides), guards)

    def matrix_strides(self, rows: Axis, columns: Axis) -> tuple[int, ...] | None:
        """The strides, if it is a plain matrix in memory."""
        is_plain = not self.offset.offset and not any(guard.conditions() for guard in self.guards)
        return self.offset.strides([rows, columns]) if is_plain else None


class GemmProblem:
    """A GEMM's sizes and index maps. Its anchors share the left matrix, and each has its own right one."""

    def __init__(self, spec: KernelSpec) -> None:
        self.anchors = spec.anchors
        self.batch, self.m, self.n, self.k = (spec.sizes[name] for name in ("batch", "m", "n", "k"))
        self.dtype = spec.anchors[0].dtype

    @staticmethod
    def of(spec: KernelSpec) -> GemmProblem:
        return Convolution(spec) if spec.kind == "convolution" else GemmProblem(spec)

    @property
    def run_length(self) -> int:
        """The longest contiguous run along k that the left operand can have."""
        return self.k

    def left(self, batch: Index, m: Index, k: Index) -> Access:
        operand = self.anchors[0].operands[-2]
        return Access.at(operand, (batch, m, k)[-len(operand.shape) :])

    def right(self, anchor: Node, batch: Index, k: Index, n: Index) -> Access:
        operand = anchor.operands[-1]
        return Access.at(operand, (batch, k, n)[-len(operand.shape) :])

    def position(self, batch: Index, m: Index, n: Index) -> Position:
        return (batch, m, n)[-len(self.anchors[0].shape) :]

    def matrices(self) -> list[tuple[int, ...] | None]:
        """The strides of the left matrix and of each right one, where they are plain matrices."""
        batch, m, n, k = Axis("batch", self.batch), Axis("m", self.m), Axis("n", self.n), Axis("k", self.k)
        rights = [self.right(anchor, along(batch), along(k), along(n)) for anchor in self.anchors]
        left = self.left(along(batch), along(m), along(k))
        return [left.matrix_strides(m, k), *(right.matrix_strides(k, n) for right in rights)]


class Convolution(GemmProblem):
    """An implicit GEMM: m counts output pixels, k the filter's taps and channels, and batch the groups."""

    @property
    def run_length(self) -> int:
        weight = self.anchors[0].args["weight"]
        return int(weight.shape[1]) if weight.type.strides[1] == 1 else self.k

    def _pixel(self, m: Index) -> Position:
        shape = self.anchors[0].shape
        return unflatten(m, shape, [0, *range(2, len(shape))])

    def _tap(self, k: Index) -> Position:
        weight = self.anchors[0].args["weight"]
        return unflatten(k, weight.shape, [dim for dim in memory_order(weight.type.strides) if dim])

    def left(self, batch: Index, m: Index, k: Index) -> Access:
        args = self.anchors[0].args
        image, pixel, tap = args["input"], self._pixel(m), self._tap(k)
        guards = tap_guards(self.anchors[0], pixel[2:], tap[2:])
        channel = batch * args["weight"].shape[1] + tap[1]
        return Access.at(image, (pixel[0], channel, *(guard.index for guard in guards)), guards)

    def right(self, anchor: Node, batch: Index, k: Index, n: Index) -> Access:
        return Access.at(anchor.args["weight"], (batch * self.n + n, *self._tap(k)[1:]))

    def position(self, batch: Index, m: Index, n: Index) -> Position:
        pixel = self._pixel(m)
        return (pixel[0], batch * self.n + n, *pixel[2:])
