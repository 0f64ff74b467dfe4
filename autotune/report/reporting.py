"""Fills in a report from what was compiled and measured."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from autotune.config import StoredChooser
from autotune.config.errors import ConfigWarning
from autotune.config.mismatch import mismatch
from autotune.measure import memory, timing
from autotune.measure.speedup import Comparison
from autotune.report.report import KernelReport, Mode, Report, merged_kernels
from compiler.build import has_triton
from compiler.ir.device import describe
from compiler.support.units import figure

if TYPE_CHECKING:
    import torch

    from compiler.engine.executable import KernelUse
    from compiler.engine.program import Program
    from compiler.engine.settings import Fallback, Settings
    from compiler.frontend import Controller
    from compiler.verify.accuracy import Verdict

_NO_GAIN = "No plan was measurably faster than eager"
_NO_TRITON = "Triton is not installed (it is made for Linux), so the plan runs on PyTorch's own kernels."


class Compiled(Protocol):
    """What a report is filled in from: a model's `Controller`, or a `Specialization` of the `torch.compile` backend."""

    @property
    def programs(self) -> Sequence[Program]: ...
    @property
    def settings(self) -> Settings: ...
    @property
    def torch_device(self) -> torch.device: ...
    @property
    def verdict(self) -> Verdict | None: ...
    @property
    def fallbacks(self) -> Sequence[Fallback]: ...


def mode_of(controller: Compiled) -> Mode:
    if not controller.programs:
        return "eager"
    if controller.settings.executor == "interpreter":
        return "interpreter"
    return "gpu" if controller.torch_device.type == "cuda" else "cpu"


def add_plan(report: Report, controller: Compiled, chooser: StoredChooser, default_us: Mapping[str, float]) -> None:
    runs = Counter(controller.programs)
    executables = [program.executable for program in runs]
    report.device = describe(controller.torch_device).name
    report.triton_kernels = sum(count * program.executable.triton_kernels for program, count in runs.items())
    report.library_calls = sum(count * program.executable.library_calls for program, count in runs.items())
    report.prepared_bytes = sum(executable.prepared_bytes for executable in executables)
    narrow = (each for program in runs if program.narrow_inputs for each in program.narrow_inputs.tensors)
    report.prepared_bytes += sum({each.data_ptr(): each.nbytes for each in narrow}.values())
    report.compiled_bytes = None if controller.fallbacks else memory.compiled_bytes(runs)
    report.fallbacks = [*controller.fallbacks, *(item for each in executables for item in each.fallbacks)]
    report.fusions = sorted({name for each in executables for name in each.options})
    report.disabled = sorted(controller.settings.disable.union(*(each.disabled for each in executables)))
    notes = [*(note for each in executables for note in each.notes), *chooser.store.warnings]
    notes += [_NO_TRITON] if executables and not has_triton() else []
    report.notes += [note for note in dict.fromkeys(notes) if note not in report.notes]
    if verdict := controller.verdict:
        report.error, report.eager_error = verdict.error, verdict.eager_error
    report.kernels = merged_kernels(
        _kernel(use, count, program, chooser, default_us)
        for program, count in runs.items()
        for use in program.executable.kernels()
    )


def add_mismatch(report: Report, controller: Compiled, chooser: StoredChooser) -> None:
    if note := mismatch(chooser, controller.programs, controller.settings.freeze):
        report.notes.append(note)
        warnings.warn(note, ConfigWarning, stacklevel=2)


def add_times(report: Report, comparison: Comparison) -> None:
    report.eager_ms, report.compiled_ms = comparison.eager.ms, comparison.compiled.ms
    report.speedup, report.eager_bytes = comparison.speedup, comparison.eager_bytes
    report.slowdown, report.compiled_bytes = comparison.slowdown, comparison.compiled_bytes
    report.notes += [comparison.note] if comparison.note and comparison.note not in report.notes else []
    report.speedup_range = timing.ratio_range(comparison.eager, comparison.compiled) if report.speedup else None


def prefer_eager(report: Report, controller: Controller, comparison: Comparison) -> None:
    times = f"{figure(comparison.compiled.ms)} ms against {figure(comparison.eager.ms)} ms"
    how = f"ours was {comparison.slowdown:.2f}x slower: " if comparison.slowdown else ""
    controller.prefer_eager(f"{_NO_GAIN} ({how}{times}), so the model runs eagerly.")
    report.mode, report.triton_kernels, report.library_calls = "eager", 0, 0
    report.compiled_ms = report.compiled_bytes = report.tuning_gain = None


def forget_eager(report: Report, controller: Controller) -> str | None:
    """Undoes `prefer_eager`, if that was called, and gives its note. The controller's next check compiles again."""
    if note := next((note for note in controller.notes if note.startswith(_NO_GAIN)), None):
        report.notes = [other for other in report.notes if other != note]
        controller.forget_eager(note)
    return note


def _kernel(
    use: KernelUse, runs: int, program: Program, chooser: StoredChooser, default_us: Mapping[str, float]
) -> KernelReport:
    spec = use.spec
    stored = chooser.kernel(spec, program.device)
    times = {timing.candidate: timing.time_us for timing in stored.best} if stored else {}
    return KernelReport(
        signature=spec.signature,
        kind=spec.kind,
        label=spec.label,
        sizes=dict(spec.sizes),
        dtype=spec.dtype,
        count=runs * use.count,
        variant=use.candidate.variant,
        knobs=use.candidate.knobs,
        origins=list(use.origins),
        source=use.source,
        time_us=times.get(use.candidate),
        default_us=default_us.get(spec.signature),
    )
