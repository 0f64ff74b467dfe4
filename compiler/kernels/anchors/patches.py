"""Implicit GEMM convolution whose tiles are boxes of pixels. TMA loads the shifted box for each tap, and pads it."""

from __future__ import annotations

import itertools
import math
from functools import lru_cache

from compiler.kernels.anchors.gemm import Side, Tile
from compiler.kernels.anchors.tma import Descriptors, suits_tma
from compiler.kernels.anchors.variant import Knobs, ceil_div, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import Descriptor
from compiler.kernels.writer import COLUMN, Writer
from compiler.lowering.index import along
from compiler.lowering.value import TRITON_TYPES, Axis

_PIXEL_DIMS = (0, 2, 3)


@lru_cache(maxsize=1024)
def _box(sizes: tuple[int, ...], pixels: int) -> tuple[int, ...]:
    """A tile's images, rows and columns: the box that wastes least, and among those the widest."""
    boxes = [box for box in itertools.product(powers_of_two(1, pixels), repeat=3) if math.prod(box) == pixels]
    return min(boxes, key=lambda box: (math.prod(map(ceil_div, sizes, box)), box[0], -min(box[2], 16), -box[1]))


class Patches(Descriptors):
    name = "patches"

    @property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(self.spec.anchors[0].shape[dim] for dim in _PIXEL_DIMS)

    def can_describe_operands(self) -> bool:
        image, weight = (operand.type for operand in self.operands())
        if len(image.shape) != 4 or set(self.spec.anchors[0].args["stride"]) != {1} or super().can_describe_operands():
            return False
        has_plain_taps = weight.strides[2] == weight.shape[3] * weight.strides[3]
        is_channels_last = image.strides[1] == weight.strides[1] == 1 and image.shape[1] >= 16
        is_aligned = all(suits_tma(tensor.strides, tensor.dtype) for tensor in (image, weight))
        return has_plain_taps and is_channels_last and is_aligned

    def space(self) -> Space | None:
        space = super().space()
        return space and {**space, "block_n": powers_of_two(64, 256, self.problem.n)}

    def _channel_steps(self, knobs: Knobs) -> int:
        return ceil_div(self.problem.run_length, knobs["block_k"])

    def steps(self, knobs: Knobs) -> int:
        return self.problem.k // self.problem.run_length * self._channel_steps(knobs)

    def row_tiles(self, knobs: Knobs) -> int:
        return math.prod(map(ceil_div, self._sizes, _box(self._sizes, knobs["block_m"])))

    def locate_rows(self, writer: Writer, knobs: Knobs, batch: Axis, columns: Side) -> Tile:
        box = _box(self._sizes, knobs["block_m"])
        counts = list(map(ceil_div, self._sizes, box))
        writer.line(f"pixel = tl.arange(0, {knobs['block_m']}){COLUMN}")
        sides = []
        for dim, (name, size, block) in enumerate(zip(("image", "y", "x"), self._sizes, box, strict=True)):
            writer.line(f"{name}_start = row_tile // {math.prod(counts[dim + 1 :])} % {counts[dim]} * {block}")
            writer.line(f"{name} = {name}_start + pixel // {math.prod(box[dim + 1 :])} % {block}")
            sides.append(Side(Axis(name, size, is_ragged=size % block != 0), f"{name}_start", block))
        image, y, x = (along(side.axis) for side in sides)
        return Tile(batch, tuple(sides), columns, (image, along(columns.axis), y, x))

    def multiply(self, writer: Writer, knobs: Knobs, tile: Tile) -> None:
        """The main loop, with the filters as the left operand and the result transposed.

        Triton would read a reshaped left operand through registers, and TMA can then overwrite it too soon.
        """
        (image, weight), args = self.operands(), self.spec.anchors[0].args
        block_m, block_n, block_k = (knobs[f"block_{side}"] for side in "mnk")
        channel_steps, pointers, width = self._channel_steps(knobs), writer.evaluator.pointers, weight.shape[3]
        shape, strides = (tuple(of[dim] for dim in (*_PIXEL_DIMS, 1)) for of in (image.shape, image.type.strides))
        box = (*(side.block for side in tile.rows), block_k)
        pixels = writer.describe(pointers[image], Descriptor(shape, strides, box))
        shape = weight.shape[2] * width, *weight.shape[:2]
        strides = weight.type.strides[3], *weight.type.strides[:2]
        taps = writer.describe(pointers[weight], Descriptor(shape, strides, (1, block_n, block_k)))
        writer.line(f"transposed = tl.zeros(({block_n}, {block_m}), tl.float32)")
        with writer.block(f"for step in range({self.steps(knobs)}):"):
            writer.line(f"tap, channel = step // {channel_steps}, step % {channel_steps} * {block_k}")
            y = f"y_start + tap // {width} * {args['dilation'][0]} - {args['padding'][0]}"
            x = f"x_start + tap % {width} * {args['dilation'][1]} - {args['padding'][1]}"
            writer.line(f"filters = tl.reshape({taps}.load([tap, n_start, channel]), ({block_n}, {block_k}))")
            writer.line(f"patch = tl.reshape({pixels}.load([image_start, {y}, {x}, channel]), ({block_m}, {block_k}))")
            writer.line("transposed = tl.dot(filters, tl.trans(patch), transposed)")
        if self.has_residual:  # Adding it goes through shared memory, so round first, as eager does.
            writer.line(f"transposed = transposed.to(tl.{TRITON_TYPES[self.problem.dtype]})")
        writer.line("total0 = tl.trans(transposed).to(tl.float32)")
