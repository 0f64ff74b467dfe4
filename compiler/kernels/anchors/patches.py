"""Implicit GEMM convolution whose tiles are boxes of pixels. TMA loads the shifted box for each tap, and pads it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from statistics import fmean
from typing import NamedTuple

from compiler.ir.layout import ceil_div, dense_strides
from compiler.kernels.anchors.gemm import Side, Tile
from compiler.kernels.anchors.tma import Descriptors, suits_tma
from compiler.kernels.anchors.variant import Knobs, powers_of_two
from compiler.kernels.candidate import Space
from compiler.kernels.source import Descriptor
from compiler.kernels.writer import COLUMN, Writer
from compiler.lowering.index import along
from compiler.lowering.value import TRITON_TYPES, Axis

_MOST_LIVE = 0.9  # Where a larger share of the taps is live, a loop of fixed length is better.


@lru_cache(maxsize=1024)
def _box(sizes: tuple[int, ...], pixels: int) -> tuple[int, ...]:
    """A tile's extent in images and along each side: the box that wastes least, and among those the widest."""
    boxes = [box for box in itertools.product(powers_of_two(1, pixels), repeat=len(sizes)) if math.prod(box) == pixels]
    return min(boxes, key=lambda box: (math.prod(map(ceil_div, sizes, box)), box[0], -min(box[-1], 16), -box[-2]))


class _Span(NamedTuple):
    """The convolution along one side of the image."""

    name: str
    size: int
    taps: int
    dilation: int
    padding: int

    def live_taps(self, start: int, block: int) -> int:
        """How many taps read more than padding, for the tile that begins at `start`."""
        return sum(-block < start + tap * self.dilation - self.padding < self.size for tap in range(self.taps))

    def write_live_taps(self, writer: Writer, block: int) -> None:
        """Defines the first live tap, and their count. That is at least 1: to read padding does no harm."""
        name, last = self.name, self.taps - 1
        reaches = ("first", self.padding + self.dilation - block), ("last", self.padding + self.size - 1)
        for end, reach in reaches:
            writer.line(f"{name}_{end} = tl.minimum(tl.maximum({reach} - {name}_start, 0) // {self.dilation}, {last})")
        writer.line(f"{name}_taps = tl.maximum({name}_last - {name}_first + 1, 1)")


class Patches(Descriptors):
    """Under a widely dilated filter, a tile skips the taps that would read only padding."""

    name = "patches"

    @cached_property
    def _pixel_dims(self) -> tuple[int, ...]:
        return (0, *range(2, len(self.spec.anchors[0].shape)))

    @cached_property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(self.spec.anchors[0].shape[dim] for dim in self._pixel_dims)

    @cached_property
    def _spans(self) -> list[_Span]:
        args = self.spec.anchors[0].args
        sizes, taps = args["input"].shape[2:], args["weight"].shape[2:]
        return list(map(_Span, "zyx"[-len(sizes) :], sizes, taps, args["dilation"], args["padding"]))

    def can_describe_operands(self) -> bool:
        (image, weight), args = (operand.type for operand in self.operands()), self.spec.anchors[0].args
        if args["transposed"] or set(args["stride"]) != {1} or super().can_describe_operands():
            return False
        inner = range(3, len(weight.shape))
        has_plain_taps = all(weight.strides[dim - 1] == weight.shape[dim] * weight.strides[dim] for dim in inner)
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

    def mean_steps(self, knobs: Knobs) -> float:
        if knobs["resident"] or all(span.dilation == 1 for span in self._spans):
            return self.steps(knobs)
        share = 1.0
        for span, size, block in zip(
            self._spans, self._sizes[1:], _box(self._sizes, knobs["block_m"])[1:], strict=True
        ):
            share *= fmean(max(1, span.live_taps(start, block)) for start in range(0, size, block)) / span.taps
        return self.steps(knobs) * (share if share < _MOST_LIVE else 1)

    def row_tiles(self, knobs: Knobs) -> int:
        return math.prod(map(ceil_div, self._sizes, _box(self._sizes, knobs["block_m"])))

    def locate_rows(self, writer: Writer, knobs: Knobs, batch: Axis, columns: Side) -> Tile:
        box = _box(self._sizes, knobs["block_m"])
        counts = list(map(ceil_div, self._sizes, box))
        writer.line(f"pixel = tl.arange(0, {knobs['block_m']}){COLUMN}")
        sides = []
        names = ("image", *(span.name for span in self._spans))
        for dim, (name, size, block) in enumerate(zip(names, self._sizes, box, strict=True)):
            writer.line(f"{name}_start = row_tile // {math.prod(counts[dim + 1 :])} % {counts[dim]} * {block}")
            writer.line(f"{name} = {name}_start + pixel // {math.prod(box[dim + 1 :])} % {block}")
            sides.append(Side(Axis(name, size, is_ragged=size % block != 0), f"{name}_start", block))
        image, *pixel = (along(side.axis) for side in sides)
        return Tile(batch, tuple(sides), columns, (image, along(columns.axis), *pixel))

    def multiply(self, writer: Writer, knobs: Knobs, tile: Tile) -> None:
        """The main loop, with the filters as the left operand and the result transposed.

        Triton would read a reshaped left operand through registers, and TMA can then overwrite it too soon.
        """
        (image, weight), pointers = self.operands(), writer.evaluator.pointers
        block_m, block_n, block_k = (knobs[f"block_{side}"] for side in "mnk")
        dims = (*self._pixel_dims, 1)
        shape, strides = (tuple(of[dim] for dim in dims) for of in (image.shape, image.type.strides))
        box = (*(side.block for side in tile.rows), block_k)
        pixels = writer.describe(pointers[image], Descriptor(shape, strides, box))
        shape = math.prod(weight.shape[2:]), *weight.shape[:2]
        strides = weight.type.strides[-1], *weight.type.strides[:2]
        taps = writer.describe(pointers[weight], Descriptor(shape, strides, (1, block_n, block_k)))
        writer.line(f"transposed = tl.zeros(({block_n}, {block_m}), tl.float32)")
        with self._main_loop(writer, knobs, tile):
            shifted = (f"{s.name}_start + {s.name}_tap * {s.dilation} - {s.padding}" for s in self._spans)
            corner = f"[image_start, {', '.join(shifted)}, channel]"
            writer.line(f"filters = tl.reshape({taps}.load([tap, n_start, channel]), ({block_n}, {block_k}))")
            writer.line(f"patch = tl.reshape({pixels}.load({corner}), ({block_m}, {block_k}))")
            writer.line("transposed = tl.dot(filters, tl.trans(patch), transposed)")
        if self.has_residual:  # Adding it goes through shared memory, so round first, as eager does.
            writer.line(f"transposed = transposed.to(tl.{TRITON_TYPES[self.problem.dtype]})")
        writer.line("total0 = tl.trans(transposed).to(tl.float32)")

    @contextmanager
    def _main_loop(self, writer: Writer, knobs: Knobs, tile: Tile) -> Iterator[None]:
        """Defines each step's first channel, its tap, and that tap's place along each side."""
        spans, channel_steps = self._spans, self._channel_steps(knobs)
        skips = self.mean_steps(knobs) < self.steps(knobs)
        for span, side in zip(spans, tile.rows[1:], strict=True) if skips else ():
            span.write_live_taps(writer, side.block)
        counts = [f"{span.name}_taps" if skips else str(span.taps) for span in spans]
        with writer.block(f"for step in range({' * '.join(counts)} * {channel_steps}):"):
            writer.line(f"tap, channel = step // {channel_steps}, step % {channel_steps} * {knobs['block_k']}")
            for dim, span in enumerate(spans):
                place = " // ".join(["tap", *counts[dim + 1 :]]) + (f" % {counts[dim]}" if dim else "")
                writer.line(f"{span.name}_tap = {place}" + (f" + {span.name}_first" if skips else ""))
            if skips:
                strides = dense_strides([span.taps for span in spans])
                writer.line("tap = " + " + ".join(f"{s.name}_tap * {by}" for s, by in zip(spans, strides, strict=True)))
            yield
