"""Launches an optimiser's multi-tensor kernels. It knows tensors only by their addresses, and so keeps none alive."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compiler.ir.layout import ceil_div
from compiler.kernels.optimizers import BLOCK, COLUMNS, CONTROLS, Rule, count_source, norm_source, update_source
from compiler.runtime.cuda_graph import is_capturing
from compiler.runtime.launch import Generated, Machine

_GRADIENT = COLUMNS.index("gradient")
_HYPERPARAMETERS = 8  # Places for each batch.


@dataclass(frozen=True)
class Batch:
    """The parameters of one group that share a launch."""

    group: int
    rule: Rule
    sizes: tuple[int, ...]
    addresses: tuple[tuple[int, ...], ...]
    """Of each one's weight and states."""
    steps: tuple[int, ...]
    """The addresses of their counts of steps, if those are on the device."""


class MultiTensorUpdate:
    """Parameters are in the order of the batches. Its launches can be captured, and its uploads cannot."""

    def __init__(self, batches: Sequence[Batch], machine: Machine) -> None:
        self.batches, device = batches, machine.torch_device
        counts = [len(batch.sizes) for batch in batches]
        programs = [[ceil_div(size, BLOCK) for size in batch.sizes] for batch in batches]
        self._values = torch.zeros(_HYPERPARAMETERS * len(batches) + sum(counts), dtype=torch.float32, device=device)
        self._controls = torch.tensor(list(CONTROLS.values()), dtype=torch.float32, device=device)
        self.controls = dict(zip(CONTROLS, self._controls, strict=True))
        self._sums = torch.zeros(sum(map(sum, programs)), 2, dtype=torch.float32, device=device)
        uploaded_steps = itertools.count(self._values[_HYPERPARAMETERS * len(batches) :].data_ptr(), 4)
        rows = []
        for batch, sizes in zip(batches, programs, strict=True):
            uploaded = list(itertools.islice(uploaded_steps, len(sizes)))
            firsts = itertools.accumulate(sizes, initial=0)
            for *head, addresses in zip(firsts, batch.sizes, batch.steps or uploaded, batch.addresses, strict=False):
                rows.append([*head, 0, *addresses, *[0] * (len(COLUMNS) - _GRADIENT - 1 - len(addresses))])
        self._rows, self._is_uploaded = torch.tensor(rows, dtype=torch.int64, device="cpu"), False
        self._table, self._gradients = torch.empty_like(self._rows, device=device), list[int]()
        self._updates: list[tuple[Generated, list[Tensor]]] = []
        self._norms: list[tuple[Generated, list[Tensor]]] = []
        parts = zip(
            batches, programs, self._table.split(counts), self._sums.split(list(map(sum, programs))), strict=True
        )
        for number, (batch, sizes, table, sums) in enumerate(parts):
            owners = torch.repeat_interleave(torch.tensor(sizes, dtype=torch.int32, device="cpu")).to(device)
            shared, values = [table, owners, self._controls], self._values[_HYPERPARAMETERS * number :]
            self._norms.append((Generated(norm_source(batch.rule, len(owners)), machine), [*shared, sums]))
            sources = [update_source(batch.rule, len(owners)), *[count_source(len(sizes))] * bool(batch.steps)]
            self._updates += [(Generated(source, machine), [*shared, values]) for source in sources]

    def load(self, hyperparameters: Sequence[Sequence[float | Tensor]], steps: Sequence[float]) -> None:
        """Each batch's, and the counts of steps so far unless those are on the device."""
        padded = [value for row in hyperparameters for value in (*row, *[0.0] * (_HYPERPARAMETERS - len(row)))]
        numbers = [0.0 if isinstance(value, Tensor) else value for value in padded]
        numbers += steps or [0.0] * len(self._rows)
        self._values.copy_(torch.tensor(numbers, dtype=torch.float32, device="cpu"), non_blocking=True)
        for place, value in enumerate(padded):
            if isinstance(value, Tensor):
                self._values[place].copy_(value.reshape(()))

    def bind(self, gradients: Sequence[Tensor]) -> None:
        """Within a capture their addresses are only noted, and a call after it uploads them."""
        if (addresses := list(map(Tensor.data_ptr, gradients))) != self._gradients:
            self._rows[:, _GRADIENT] = torch.tensor(addresses, dtype=torch.int64, device="cpu")
            self._gradients, self._is_uploaded = addresses, False
        if not (self._is_uploaded or is_capturing()):
            self._table.copy_(self._rows, non_blocking=True)
            self._is_uploaded = True

    def measure(self) -> tuple[Tensor, Tensor]:
        """The unscaled gradients' 2-norm, and whether any of them is not finite."""
        for kernel, inputs in self._norms:
            kernel(inputs, (), {})
        squares, flag = self._sums.sum(0)
        return squares.sqrt(), flag.isnan()

    def apply(self) -> None:
        for kernel, inputs in self._updates:
            kernel(inputs, (), {})
