"""Builds a loaded model's runner, and checks it on made-up arguments and again on the first real ones."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from compiler.build.pool import builds_so_far
from compiler.engine.inputs import default_modes
from compiler.engine.program import Program
from compiler.engine.settings import Fallback, Settings
from compiler.ir.device import Device, describe
from compiler.ir.layout import allocate
from compiler.ir.options import OPTIONS
from compiler.kernels.candidate import ATEN, Choices
from compiler.saved.contents import Contents, Tuning
from compiler.saved.errors import InvalidError, SavedModelError
from compiler.saved.graphs import check_types
from compiler.saved.report import LoadReport
from compiler.saved.runner import FileRunner
from compiler.saved.trial_inputs import trial_inputs
from compiler.support.draws import private_draws
from compiler.support.errors import KernelError, UnsuitableError, UsageError
from compiler.verify import verified_cache
from compiler.verify.checking import Expectation

_UNBUILT = "The graph refuses made-up arguments, so its kernels are built and checked at the first call."


class CheckedRunner:
    """Called as a `FileRunner` is. `stored` has a tensor for each of the graph's inputs, or None for an argument."""

    def __init__(
        self,
        contents: Contents,
        stored: Sequence[Tensor | None],
        checksum: str,
        device: torch.device,
        settings: Settings,
    ) -> None:
        self._contents, self._checksum, self._device = contents, checksum, device
        self._settings = replace(settings, disable=contents.disable, chooser=self._choose)
        self._runner: FileRunner | None = None
        self._lock = threading.Lock()
        arguments = contents.places("argument")
        self._weights = {
            place: each for place, each in enumerate(stored) if each is not None and place not in arguments
        }
        settings.on_phase("lookup")
        known = verified_cache.find(verified_cache.file_key(checksum, device, settings.executor))
        settings.on_phase("check")
        trial = trial_inputs(contents.graph, stored, device, for_check=known is None)
        self._known = None if trial is None or known is None else Tuning.from_json(known)
        self._is_verified = self._known is not None
        """Whether calls need no more checks."""
        self.report = LoadReport(contents.name, describe(device).name, 0, 0, "none", not self._is_verified, 0, [], [])
        if trial is None:
            self._note(_UNBUILT)
        else:
            self._build(trial)
            if not self._is_verified:
                self._check(trial, is_real=False)
        self._settings = replace(self._settings, on_phase=lambda phase: None)

    def __call__(self, given: list[Tensor]) -> list[Tensor]:
        if not self._is_verified:
            with self._lock, default_modes(self._device):
                self._check_first_call(given)
        assert self._runner is not None
        return self._runner(given)

    def __reduce__(self) -> NoReturn:
        raise UsageError("A loaded model cannot be copied or pickled. Call nbtune.load on its file again.")

    def _check_first_call(self, given: list[Tensor]) -> None:
        """On copies, so that the call acts once. If the graph raises on these arguments, the next call is checked."""
        if self._is_verified:  # By another thread.
            return
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UsageError(
                "A loaded model's first call is checked, which a CUDA graph cannot hold. Call it once first."
            )
        copies = iter(given)
        inputs = [
            self._weights[place] if place in self._weights else allocate(node.type, self._device).copy_(next(copies))
            for place, node in enumerate(self._contents.graph.inputs)
        ]
        if self._runner is None:
            try:
                self._build(inputs)
            except InvalidError as error:
                raise SavedModelError(f"Cannot run the loaded model: {error}. Save the model again.") from None
        self._check(inputs, is_real=True)
        self._is_verified = True

    def _choose(self, graph_key: str, device: Device) -> Choices:
        if self._known:
            return replace(self._known.choices(device), is_verified=True)
        return self._contents.tuning.choices(device)

    def _build(self, inputs: list[Tensor]) -> None:
        """A program checks its kernels as it is built, but leaves a near miss to a check of the whole."""
        if not self._known:
            with private_draws():
                check_types(self._contents.graph, inputs)
        self._install(inputs, self._settings)

    def _check(self, inputs: list[Tensor], is_real: bool) -> None:
        assert self._runner is not None
        try:
            check = Expectation(self._contents.graph, inputs, self._device, tf32=False).check
            check(self._runner.outputs_on(inputs, self._device), alone=False)
        except torch.OutOfMemoryError:
            return self._note("Memory was too short to check the model as a whole.")
        except KernelError as error:
            if isinstance(error, UnsuitableError) and not is_real:  # Rounding matters only on real values.
                return self._note(f"On made-up arguments {error}, so the first call decides.")
            if self._settings.strict:
                raise KernelError(f"The loaded model is wrong: {error}. Without strict=True it runs in ATen.") from None
            fallback = Fallback("failed", "model", "", f"with our kernels {error}")
        else:
            if is_real:
                self._runner.remember_as_verified(self._checksum, self._device, self._settings.executor)
            return None
        self._runner = None  # Frees its memory for the next one.
        in_aten = Choices(frozenset(OPTIONS), lambda spec: ATEN)
        self._install(inputs, replace(self._settings, executor="auto", chooser=lambda key, device: in_aten))
        self.report.fallbacks.append(fallback)
        self._is_verified = True

    def _install(self, inputs: list[Tensor], settings: Settings) -> None:
        builds, report = builds_so_far(), self.report
        self._runner = FileRunner(self._contents, inputs, settings)
        executable = self._runner.program.executable
        report.triton_kernels, report.library_calls = executable.triton_kernels, executable.library_calls
        report.config_match = _match(self._contents.tuning, self._runner.program)
        report.builds += builds_so_far() - builds
        report.fallbacks = list(executable.fallbacks)
        self._note(*executable.notes)

    def _note(self, *notes: str) -> None:
        self.report.notes += [note for note in notes if note not in self.report.notes]


def _match(tuning: Tuning, program: Program) -> str:
    """As for a tuned config: how much of what was saved is in use."""
    if program.device.is_gpu != (tuning.arch != "cpu"):
        return "none"
    if (program.device.name, program.device.arch) != (tuning.device, tuning.arch):
        return "other_device"
    return "exact" if program.executable.picks == tuning.picks else "partial"
