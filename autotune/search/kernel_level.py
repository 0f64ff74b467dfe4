"""Resumes each kernel's study from the config file, and records its results there."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from autotune.config import KernelEntry, StoredChooser
from autotune.search.kernel_search import TunedKernel
from autotune.search.kernel_study import KernelStudy
from autotune.search.space import SearchSpace
from compiler.fusion.spec import KernelSpec
from compiler.ir.device import Device
from compiler.kernels.roofline import floor_us

_STORED_SEEDS = 3


class KernelLevel:
    def __init__(self, uses: Sequence[tuple[KernelSpec, int]], device: Device, chooser: StoredChooser) -> None:
        self._device = device
        self._chooser = chooser
        self._stored = {spec.signature: chooser.kernel(spec, device) for spec, _ in uses}
        self.kernels = [self._resume(spec, count) for spec, count in uses]
        self._first_us = {kernel: kernel.study.best_us for kernel in self.kernels}

    @property
    def saved_us(self) -> float:
        """What the winners so far would save in one call, if each did as well in place as alone."""
        total = 0.0
        for kernel in self.kernels:
            before = self._first_us[kernel] or default_us(kernel)
            total += kernel.count * (before - (kernel.study.best_us or before)) if before else 0.0
        return total

    def obstacles(self) -> list[str]:
        reasons = Counter(kernel.untestable for kernel in self.kernels if kernel.untestable)
        total = len(self.kernels)
        return [f"{count} of {total} kernels were not tuned: {reason}." for reason, count in reasons.most_common(3)]

    def record(self, effort: float | None, versions: str) -> None:
        """Store the studies' results. With `effort`, the search ran its course, and marks even untried kernels done."""
        for kernel in self.kernels:
            stored, study = self._stored[kernel.spec.signature], kernel.study
            finished = effort is not None and kernel.untestable is None
            if finished or kernel.trials:
                entry = KernelEntry.of(
                    kernel.spec,
                    study.times,
                    study.tried,
                    finished=finished or bool(stored and stored.finished),
                    spent_s=kernel.seconds + (stored.spent_s if stored else 0.0),
                    budget_s=max(effort if effort and finished else 0.0, stored.budget_s if stored else 0.0),
                )
                self._chooser.store.record(self._device, replace(entry, tuned_with=versions))

    def _resume(self, spec: KernelSpec, count: int) -> TunedKernel:
        stored = self._stored[spec.signature]
        study = KernelStudy(
            spec.signature,
            SearchSpace.of(spec, self._device),
            seeds=self._chooser.seeds(spec, self._device, _STORED_SEEDS),
            times={timing.candidate: timing.time_us for timing in stored.best} if stored else {},
            tried=stored.tried if stored else (),
            seed=zlib.crc32(spec.signature.encode()),
        )
        return TunedKernel(spec, count, floor_us(spec, self._device), study)


def default_us(kernel: TunedKernel) -> float | None:
    return kernel.study.times.get(kernel.study.space.suggestions[0])
