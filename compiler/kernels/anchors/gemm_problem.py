"""Matmuls and convolutions as one problem: `batch` GEMMs of an m by k and a k by n matrix."""

from __future__ import annotations

import math
from dataclasses import dataclass

from compiler.fusion.spec import KernelSpec
from compiler.ir.graph import Node
from compiler.ir.layout import memory_order
from compiler.lowering.index import Index, Position, along, unflatten, weighted_sum
from compiler.lowering.memory import Guard, Guards
from compiler.lowering.ops.transposed import is_tiling, per_phase, strides_of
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

    shares_left = False
    """Whether the GEMMs of the batch read much the same left matrix."""

    def __init__(self, spec: KernelSpec) -> None:
        self.anchors = spec.anchors
        self.batch, self.m, self.n, self.k = (spec.sizes[name] for name in ("batch", "m", "n", "k"))
        self.dtype = spec.anchors[0].operands[-1].dtype if spec.multiplies_codes else spec.anchors[0].dtype
        """Of its operands."""

    @staticmethod
    def of(spec: KernelSpec) -> GemmProblem:
        if spec.kind != "convolution":
            return GemmProblem(spec)
        if not spec.anchors[0].args["transposed"]:
            return Convolution(spec)
        return TilingConvolution(spec) if is_tiling(spec.anchors[0]) else TransposedConvolution(spec)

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


class TilingConvolution(GemmProblem):
    """A transposed convolution whose stride is its filter's size: m counts input pixels, and n taps and channels."""

    def _pixel(self, m: Index) -> Position:
        shape = self.anchors[0].source.shape
        return unflatten(m, shape, [0, *range(2, len(shape))])

    def _tap(self, n: Index) -> Position:
        shape = self.anchors[0].args["weight"].shape
        return unflatten(n, shape, [*range(2, len(shape)), 1])

    def left(self, batch: Index, m: Index, k: Index) -> Access:
        image, _, *pixel = self._pixel(m)
        return Access.at(self.anchors[0].source, (image, batch * self.k + k, *pixel))

    def right(self, anchor: Node, batch: Index, k: Index, n: Index) -> Access:
        return Access.at(anchor.args["weight"], (batch * self.k + k, *self._tap(n)[1:]))

    def position(self, batch: Index, m: Index, n: Index) -> Position:
        (image, _, *pixel), (_, channel, *tap) = self._pixel(m), self._tap(n)
        channels, *window = self.anchors[0].args["weight"].shape[1:]
        places = (at * size + step for at, size, step in zip(pixel, window, tap, strict=True))
        return (image, batch * channels + channel, *places)


class TransposedConvolution(GemmProblem):
    """Batch counts groups and phases, m a phase's pixels, and k its taps and the channels."""

    shares_left = True

    def __init__(self, spec: KernelSpec) -> None:
        super().__init__(spec)
        node = self.anchors[0]
        self._node, self._weight, self._strides = node, node.args["weight"], strides_of(node)
        self.window = per_phase(node, self._weight.shape)
        """The most taps that a phase has along each side."""

    @property
    def run_length(self) -> int:
        return self.k // math.prod(self.window)

    @property
    def live_share(self) -> float:
        """The share of `window` that a phase has on average. It is 1 if the strides divide the filter's size."""
        return float(math.prod(self._weight.shape[2:]) / math.prod([*self.window, *self._strides]))

    def live_taps(self, batch: Index) -> list[Index]:
        """How many taps this phase has along each side."""
        sides = zip(self._origins(batch), self._weight.shape[2:], self._strides, strict=True)
        return [(origin % stride * -1 + (taps + stride - 1)) // stride for origin, taps, stride in sides]

    def _phase(self, batch: Index) -> Position:
        """The group, and the phase along each side."""
        return unflatten(batch, [self._node.args["groups"], *self._strides])

    def _origins(self, batch: Index) -> list[Index]:
        """Where the phase's first pixel lies before the padding is cut off."""
        return [
            phase + margin for phase, margin in zip(self._phase(batch)[1:], self._node.args["padding"], strict=True)
        ]

    def _pixel(self, batch: Index, m: Index) -> Position:
        """The image, and the place among the phase's pixels. A phase that has one fewer computes its last twice."""
        shape = self._node.shape
        image, *places = unflatten(m, [shape[0], *per_phase(self._node, shape)])
        sides = zip(places, self._phase(batch)[1:], self._strides, shape[2:], strict=True)
        return (image, *(at - (at * stride + phase) // size for at, phase, stride, size in sides))

    def _tap(self, batch: Index, k: Index) -> tuple[Index, Position, Guards]:
        """The input channel, the place among the phase's taps, and that in the filter, which may lie past its end."""
        *steps, channel = unflatten(k, [*self.window, self.run_length])
        sides = zip(steps, self._origins(batch), self._strides, self._weight.shape[2:], strict=True)
        taps = tuple(Guard(step * stride + origin % stride, size) for step, origin, stride, size in sides)
        return self._phase(batch)[0] * self.run_length + channel, tuple(steps), taps

    def left(self, batch: Index, m: Index, k: Index) -> Access:
        (image, *pixel), (channel, steps, taps), source = self._pixel(batch, m), self._tap(batch, k), self._node.source
        geometry = self._origins(batch), self._strides, self._node.args["dilation"], source.shape[2:]
        sides = zip(pixel, steps, *geometry, strict=True)
        guards = [Guard(at + origin // stride - step * gap, size) for at, step, origin, stride, gap, size in sides]
        return Access.at(source, (image, channel, *(guard.index for guard in guards)), (*guards, *taps))

    def right(self, anchor: Node, batch: Index, k: Index, n: Index) -> Access:
        channel, _, taps = self._tap(batch, k)
        return Access.at(self._weight, (channel, n, *(tap.index for tap in taps)), taps)

    def position(self, batch: Index, m: Index, n: Index) -> Position:
        (image, *pixel), (group, *phases) = self._pixel(batch, m), self._phase(batch)
        places = (at * stride + phase for at, stride, phase in zip(pixel, self._strides, phases, strict=True))
        return (image, group * self.n + n, *places)
