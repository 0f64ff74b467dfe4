"""float32 GEMMs on the tensor cores, at float32's accuracy: three TF32 products of operands split in two (3xTF32).

Triton's own `tf32x3` rounds the largest finite values to infinity, and loses the low parts of the smallest.
"""

from __future__ import annotations

import torch

from compiler.kernels.anchors.gemm import MOST_ACCUMULATORS, Gemm, Tile
from compiler.kernels.anchors.pointers import Pointers
from compiler.kernels.anchors.tma import Descriptors
from compiler.kernels.anchors.variant import Knobs, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.writer import Writer
from compiler.lowering.index import along
from compiler.lowering.value import Value, apply

_SCALE = 2.0**13  # TF32 lacks 13 bits. Scaled by as many, even a subnormal number keeps its last one.
_HIGH_PART = "(({0}.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)"
_DEEPEST_STEP = 32  # Tensor cores truncate as they add, so each step's sum starts afresh and is kept short.
_MOST_PER_THREAD = 64  # A step's sum needs as many registers as the total.
_FEWEST_FLOPS = 1 << 21  # Below this, the launch is all that a GEMM costs.
_SPLIT_BYTES_PER_US = 200e3
_WAITS_US = 0.2  # A step waits for each of its products, which a second program on the SM mostly hides.


class Tf32x3(Gemm):
    """Replaces the step of a GEMM that loads float32 tiles."""

    def narrowed(self, space: Space | None) -> Space | None:
        problem = self.problem
        # From sm100 on, Triton 3.6 fails to build it.
        if space is None or not 80 <= self.device.capability < 100 or problem.dtype != torch.float32 or self.spec.tf32:
            return None
        if min(problem.m, problem.n, problem.k) < 16 or self.spec.flops < _FEWEST_FLOPS or self.spec.widens_weights:
            return None
        return {**space, "block_k": powers_of_two(16, _DEEPEST_STEP, problem.k)}

    def warps_for(self, knobs: Knobs) -> int:
        return 8 if self.accumulators(knobs) >= 8192 and knobs["block_m"] >= 128 else super().warps_for(knobs)

    def shared_bytes(self, knobs: Knobs) -> int:
        return super().shared_bytes(knobs) + self._parts_bytes(knobs)

    def _parts_bytes(self, knobs: Knobs) -> int:
        """Both parts of a right tile reach wgmma through shared memory."""
        right = knobs["block_n"] * knobs["block_k"] * len(self.spec.anchors) * self.problem.dtype.itemsize
        return 2 * right if self.device.capability >= 90 else 0

    def objection(self, knobs: Knobs) -> str | None:
        if self.accumulators(knobs) > _MOST_PER_THREAD * 32 * knobs["warps"]:
            return "the accumulators would not fit in registers"
        if self.device.capability >= 90 and 64 <= knobs["block_m"] < 16 * knobs["warps"]:
            return "chained products give each warp 16 rows of its own"
        is_full = self.accumulators(knobs) == _MOST_PER_THREAD * 32 * knobs["warps"]
        if self.device.capability < 90 and is_full and knobs["block_k"] == _DEEPEST_STEP:
            return "the operands' parts would not fit in registers"
        return super().objection(knobs)

    def arithmetic_us(self, knobs: Knobs) -> float:
        speed = self.device.speed
        splitting = (self.stage_bytes(knobs) + self._parts_bytes(knobs)) / (_SPLIT_BYTES_PER_US * speed.float32)
        is_alone = 4 * self.accumulators(knobs) > MOST_ACCUMULATORS or self.tiles(knobs) <= self.device.processors
        return self.dot_us(knobs, 3 * 2 / speed.tensor_cores) + splitting + _WAITS_US * (1 if is_alone else 0.25)

    def handicap(self, knobs: Knobs) -> float:
        return 1 if knobs["block_m"] <= 128 else 1.1  # A taller left tile leaves no register to spare.

    def accumulate(self, writer: Writer, knobs: Knobs, left: Value, rights: list[Value]) -> None:
        def dot(*operands: str) -> str:
            return f'tl.dot({", ".join(operands)}, input_precision="tf32")'

        (high, low), *others = (_split(writer, tile) for tile in (left, *rights))
        for number, (right_high, right_low) in enumerate(others):
            small = dot(high, right_low, dot(low, right_high))  # First: added to a large sum, they would be cut.
            writer.line(f"total{number} += {dot(high, right_high, small)} * {_SCALE**-2}")

    def finish_totals(self, writer: Writer, knobs: Knobs, tile: Tile) -> None:
        """Computes again, with plain multiplications, each total that is not finite.

        An operand that is infinite, NaN or too large to scale always gives one, so the main loop needs no checks.
        """
        problem, batch, m, n = self.problem, along(tile.batch), tile.rows[0].axis, tile.columns.axis
        for number, anchor in enumerate(self.spec.anchors):
            total, lost = f"total{number}", f"lost{number}"
            writer.line(f'{lost} = ~(tl.abs({total}) < float("inf"))')
            with writer.block(f"if tl.max(tl.max({lost}.to(tl.int32), 1), 0) > 0:"):
                # A sum of its own would get another layout than the total's, and spill.
                writer.line(f"{total} = tl.where({lost}, 0.0, {total})")
                with writer.block(f"for depth in tl.range({problem.k}, num_stages=1):"):
                    k = along(writer.scalar_axis("k", problem.k, "depth"))
                    column = writer.emit(self.read(writer, problem.left(batch, along(m), k), k, m))
                    row = writer.emit(self.read(writer, problem.right(anchor, batch, k, along(n)), k, n))
                    writer.line(f"{total} = tl.where({lost}, {total} + {column} * {row}, {total})")


def _split(writer: Writer, tile: Value) -> tuple[str, str]:
    """The scaled tile rounded to TF32, and what that leaves. Truncating instead would bias every product."""
    high = apply(_HIGH_PART, scaled := tile * _SCALE)
    return writer.emit(high), writer.emit(scaled - high)


class PointersTf32x3(Tf32x3, Pointers):
    name = "pointers_tf32x3"

    def space(self) -> Space | None:
        return self.narrowed(super().space())


class DescriptorsTf32x3(Tf32x3, Descriptors):
    name = "descriptors_tf32x3"
    dtypes = (torch.float32,)

    def space(self) -> Space | None:
        space = self.narrowed(super().space())
        return space and {**space, "resident": (0,)}  # Triton cannot flatten a loop over tiles that holds two loops.
