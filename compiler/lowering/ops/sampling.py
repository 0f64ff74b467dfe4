"""`grid_sample`: interpolation at coordinates that are data."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import torch

from compiler.ir.graph import Node
from compiler.lowering import functions as fn
from compiler.lowering.index import ZERO
from compiler.lowering.memory import Guard
from compiler.lowering.ops.rule import Lowering
from compiler.lowering.value import Value, where

if TYPE_CHECKING:
    from compiler.lowering.evaluator import Site

GRID_SAMPLE = "aten.grid_sampler_2d.default"
BILINEAR, _NEAREST = 0, 1
ZEROS, _REFLECTION = 0, 2
_MARGIN = 2  # This far outside the image, every tap is padding.


def _reflected(at: Value, low: float, span: float) -> Value:
    if not span:
        return at * 0
    distance = fn.absolute(at - low)
    rest, flips = fn.fmod(distance, at.like(span)), fn.floor(distance / span)
    return where(fn.floor(flips * 0.5).equals(flips * 0.5), rest, span - rest) + low


def _clipped(at: Value, low: float, high: float) -> Value:
    """NaN becomes `low`, as in eager."""
    return where(at > low, where(at < high, at, high), low)


def _coordinate(site: Site, component: int) -> tuple[Value, int]:
    """In pixels, with the image's size along it."""
    args, (batch, _, *pixel) = site.node.args, site.position
    size, is_aligned = site.node.source.shape[-1 - component], args["align_corners"]
    at = site.read(
        args["grid"], (batch, *pixel, ZERO + component), dtype=torch.promote_types(site.node.dtype, torch.float32)
    )
    at = (at + 1) * ((size - 1) / 2) if is_aligned else ((at + 1) * size - 1) * 0.5
    if args["padding_mode"] == _REFLECTION:
        at = _reflected(at, 0, size - 1) if is_aligned else _reflected(at, -0.5, size)
    return (at if args["padding_mode"] == ZEROS else _clipped(at, 0, size - 1)), size


def _taps(site: Site, at: Value, size: int) -> list[tuple[Guard, Value]]:
    """The pixels round a coordinate, each with its weight."""
    is_nearest = site.node.args["interpolation_mode"] == _NEAREST
    near = _clipped(at, -_MARGIN, size + _MARGIN)
    first = fn.rounding("rint")(near) if is_nearest else fn.floor(near)
    index = site.index(first.to(torch.int32) + _MARGIN, size + 2 * _MARGIN + 1) - _MARGIN
    if is_nearest:
        return [(Guard(index, size), at.like(1))]
    share = near - first
    if site.node.type.device == "cpu":  # There a coordinate that is not finite gives NaN, and on a GPU the padding.
        share += at - at
    return [(Guard(index, size), 1 - share), (Guard(index + 1, size), share)]


def _grid_sample(site: Site) -> Value:
    columns, rows = (_taps(site, *_coordinate(site, component)) for component in range(2))
    total = None
    for (row, down), (column, across) in itertools.product(rows, columns):
        pixel = site.read_or(site.node.source, (*site.position[:2], row.index, column.index), [row, column], 0)
        term = pixel * (down * across) if len(rows) > 1 else pixel
        total = term if total is None else total + term
    assert total is not None
    return total


def _refusal(node: Node) -> str | None:
    return None if node.args["interpolation_mode"] in (BILINEAR, _NEAREST) else "it is bicubic"


SAMPLING: dict[str, Lowering] = {
    GRID_SAMPLE: Lowering(
        "window", _grid_sample, _refusal, is_step=lambda node: node.args["interpolation_mode"] == _NEAREST
    )
}
