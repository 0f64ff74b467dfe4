"""A weight as narrow codes and their scales."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from compiler.ir.graph import TensorType
from compiler.ir.narrow_ops import GROUP, GROUP_WORDS, INT4_ZERO, NIBBLES
from compiler.narrow.formats import Format, Precision

TINY = 1e-30
"""The least scale. A row of zeros has it."""
_PIECE = 1 << 24  # Elements that are widened at once.


@dataclass(eq=False)
class NarrowWeight:
    """Of a matrix with one row for each output, as `nn.Linear` has."""

    format: Format
    codes: Tensor
    scales: Tensor
    """One for each row, or with int4 for each group in a row."""
    longest_row: Tensor
    """Its Euclidean length."""

    @staticmethod
    def empty(rows: int, depth: int, format: Format, device: torch.device) -> NarrowWeight:
        is_packed = format.bits == 4
        codes = torch.empty(rows, depth // NIBBLES if is_packed else depth, dtype=format.dtype, device=device)
        scales = codes.new_empty((rows, depth // GROUP) if is_packed else rows, dtype=torch.float32)
        return NarrowWeight(format, codes, scales, scales.new_empty(1))

    @staticmethod
    def of(matrix: Tensor, format: Format) -> NarrowWeight:
        (made := NarrowWeight.empty(matrix.size(0), matrix.size(1), format, matrix.device)).fill(matrix)
        return made

    @staticmethod
    def shared(matrix: Tensor, format: Format, precision: Precision) -> NarrowWeight:
        """The model's one copy of what lies at this address, as that is now."""
        key = matrix.data_ptr(), matrix.device, TensorType.of(matrix), format.weights
        if (found := precision.weights.get(key)) is None:
            found = precision.weights[key] = NarrowWeight.of(matrix, format)
        else:
            found.fill(matrix)
        return found

    @property
    def tensors(self) -> list[Tensor]:
        return [self.codes, self.scales, self.longest_row]

    def fill(self, matrix: Tensor) -> None:
        rows, lengths = max(_PIECE // matrix.size(1), 1), []
        for piece, codes, scales in zip(*(each.split(rows) for each in (matrix, self.codes, self.scales)), strict=True):
            piece = piece.detach().float()
            lengths.append(torch.linalg.vector_norm(piece, dim=1).amax())
            made = _packed(piece) if self.format.bits == 4 else _by_rows(piece, self.format)
            codes.copy_(made[0])
            scales.copy_(made[1])
        self.longest_row.copy_(torch.stack(lengths).amax())


def _by_rows(matrix: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    scales = (matrix.abs().amax(1) / format.largest).clamp_min(TINY)
    scaled = matrix / scales[:, None]
    return (scaled if format.dtype.is_floating_point else scaled.round_()), scales


def _packed(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The codes run from -8 to 7, so a scale's sign puts its group's extreme at -8."""
    groups = matrix.unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=2)
    scales = torch.where(high > -low, high, low) / -INT4_ZERO
    scales = scales.masked_fill(scales.abs() < TINY, TINY)
    codes = (groups / scales[..., None]).round_().add_(INT4_ZERO).clamp_(0, 15).int()
    shifts = torch.arange(0, 4 * NIBBLES, 4, dtype=torch.int32, device=matrix.device)[:, None]
    return (codes.unflatten(2, (NIBBLES, GROUP_WORDS)) << shifts).sum(2, dtype=torch.int32).flatten(1), scales
