"""Builds a loaded model's runner, and checks it on made-up arguments and again on the first real ones."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from compiler.build.pool import builds_so_far
from compiler.engine.inputs import default_modes
from compiler.engine.program import Program
from compiler.engine.settings import Fallback, Settings
from compiler.ir.device import Device, describe
from compiler.ir.graph import Graph
from compiler.ir.layout import allocate
from compiler.ir.options import OPTIONS
from compiler.kernels.candidate import ATEN, Choices
from compiler.runtime.constant_folding import ConstantFolder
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
        folder: ConstantFolder | None = None,
    ) -> None:
        """A `folder` is that of a range of sizes, of which this is one plan."""
        self._contents, self._checksum, self._device, self._folder = contents, checksum, device, folder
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
        trial = trial_inputs(contents.graph, stored, device, for_check=known is None, sizes_vary=folder is not None)
        self._known = None if trial is None or known is None else Tuning.from_json(known)
        self._is_verified = self._known is not None
        """Whether calls need no more checks."""
        self.report = LoadReport(contents.name, describe(device).name, 0, 0, "none", not self._is_verified, 0, [], [])
        if trial is None:
            self._note(_UNBUILT)
        else:
            self._build(trial)
            if not self._is_verified:
                self._check(contents.graph, trial, is_real=False)
        self._settings = replace(self._settings, on_phase=lambda phase: None)

    def __call__(self, given: list[Tensor]) -> list[Tensor]:
        if not self._is_verified:
            self.check_on(given)
        assert self._runner is not None
        return self._runner(given)

    def check_on(self, given: list[Tensor]) -> None:
        """What its first call does before it answers."""
        with self._lock, default_modes(self._device):
            self._check_first_call(given)

    def _check_first_call(self, given: list[Tensor]) -> None:
        """On copies, so that the call acts once. If the graph raises on these arguments, the next call is checked."""
        if self._is_verified:  # By another thread.
            return
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise UsageError(
                "A loaded model's first call is checked, which a CUDA graph cannot hold. Call it once first."
            )
        copies, graph = iter(given), self._graph_for(given)
        inputs = [
            self._weights[place] if place in self._weights else allocate(node.type, self._device).copy_(next(copies))
            for place, node in enumerate(graph.inputs)
        ]
        if self._runner is None:
            try:
                self._build(inputs)
            except InvalidError as error:
                raise SavedModelError(f"Cannot run the loaded model: {error}. Save the model again.") from None
        self._check(graph, inputs, is_real=True)
        self._is_verified = True

    def _graph_for(self, given: list[Tensor]) -> Graph:
        return self._contents.graph

    def _check_types(self, inputs: list[Tensor]) -> None:
        check_types(self._contents.graph, inputs)

    def _new_runner(self, inputs: list[Tensor], settings: Settings) -> FileRunner:
        return FileRunner(self._contents, inputs, settings, folder=self._folder)

    def _choose(self, graph_key: str, device: Device) -> Choices:
        if self._known:
            return replace(self._known.choices(device), is_verified=True)
        return self._contents.tuning.choices(device)

    def _build(self, inputs: list[Tensor]) -> None:
        """A program checks its kernels as it is built, but leaves a near miss to a check of the whole."""
        if not self._known:
            with private_draws():
                self._check_types(inputs)
        self._install(inputs, self._settings)

    def _check(self, graph: Graph, inputs: list[Tensor], is_real: bool) -> None:
        assert self._runner is not None
        try:
            check = Expectation(graph, inputs, self._device, tf32=False).check
            check(self._runner.outputs_on(inputs), alone=False)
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
        return self._fall_back(inputs, fallback)

    def _fall_back(self, inputs: list[Tensor], fallback: Fallback) -> None:
        self._runner = None  # Frees its memory for the next one.
        self._install(inputs, in_aten(self._settings))
        self.report.fallbacks.append(fallback)
        self._is_verified = True

    def _install(self, inputs: list[Tensor], settings: Settings) -> None:
        builds, report = builds_so_far(), self.report
        self._runner = self._new_runner(inputs, settings)
        executable = self._runner.program.executable
        report.triton_kernels, report.library_calls = executable.triton_kernels, executable.library_calls
        report.config_match = _match(self._contents.tuning, self._runner.program, is_one_of_many=bool(self._folder))
        report.builds += builds_so_far() - builds
        report.fallbacks = list(executable.fallbacks)
        self._note(*executable.notes)

    def _note(self, *notes: str) -> None:
        self.report.notes += [note for note in notes if note not in self.report.notes]


def in_aten(settings: Settings) -> Settings:
    """For a plan with no fusion and no kernel of ours."""
    choices = Choices(frozenset(OPTIONS), lambda spec: ATEN)
    return replace(settings, executor="auto", chooser=lambda key, device: choices)


def _match(tuning: Tuning, program: Program, is_one_of_many: bool) -> str:
    """As for a tuned config: how much of what was saved is in use."""
    if program.device.is_gpu != (tuning.arch != "cpu"):
        return "none"
    if (program.device.name, program.device.arch) != (tuning.device, tuning.arch):
        return "other_device"
    picks = program.executable.picks
    saved = {signature: tuning.picks.get(signature) for signature in picks} if is_one_of_many else tuning.picks
    return "exact" if picks == saved else "partial"
