"""From a file to a running model, with no tracing and no tuning."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from compiler.build.pool import builds_so_far
from compiler.candidate import ATEN, Choices
from compiler.device import Device
from compiler.errors import KernelError, NbtuneError, UsageError, summarize
from compiler.options import OPTIONS
from compiler.phases import PhaseClock
from compiler.program import Program
from compiler.runtime.checking import Expectation, same_draws
from compiler.saved import container, known_good
from compiler.saved.contents import Contents, Tuning
from compiler.saved.errors import InvalidError, SavedModelError
from compiler.saved.graphs import DEVICE_TYPES, UnknownOpError, check_types
from compiler.saved.model import LoadedModel
from compiler.saved.report import LoadReport
from compiler.saved.runner import FileRunner, lasting
from compiler.settings import Fallback, Settings


def load(
    path: str | os.PathLike[str],
    device: str | torch.device | None = None,
    *,
    strict: bool = False,
    executor: str = "auto",
) -> LoadedModel:
    """Open a file that `fast.save` wrote. The result is called as the model was, and has a `report`.

    Args:
        path: The file.
        device: Where to run. Left out, the kind of device that it was saved on, or the CPU if there is no GPU.
        strict: Make a kernel that fails an error, not a fallback.
        executor: "auto", or "interpreter" to run the generated kernels on CPU tensors.
    """
    file, clock = container.as_path(path), PhaseClock()
    clock.begin("read")
    settings = Settings(freeze=True, strict=strict, executor=executor, on_phase=clock.begin)
    try:
        return _load(file, device, settings, clock)
    except UnknownOpError as error:
        raise SavedModelError(f"Cannot load {file}: {error}. If a newer nbtune saved it, upgrade.") from None
    except InvalidError as error:
        raise SavedModelError(f"Cannot load {file}: {error}. Save the model again.") from None
    except (NbtuneError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise SavedModelError(f"The model in {file} does not run here: {summarize(error)}") from error


def _load(file: Path, wanted: str | torch.device | None, settings: Settings, clock: PhaseClock) -> LoadedModel:
    description, stored, checksum = container.read(file)
    contents, builds, notes = Contents.from_json(description), builds_so_far(), []
    device = find_device(wanted, contents.device_type if settings.executor == "auto" else "cpu")
    if device.type != contents.device_type:
        notes.append(f"It was saved on {contents.device_type}, so its tuning does not apply on {device.type}.")
        contents = contents.moved(device.type)
    with lasting(device):
        clock.begin("weights")
        tensors = contents.tensors(stored, device)
        del stored
        clock.begin("lookup")
        known = known_good.find(checksum, device, settings.executor)

        def choose(graph_key: str, device: Device) -> Choices:
            return replace(known.choices(device), proven=True) if known else contents.tuning.choices(device)

        settings = replace(settings, disable=contents.disable, chooser=choose)
        if known:
            runner = FileRunner(contents, tensors, settings)
        else:
            runner, is_right = _checked(contents, tensors, device, settings)
            if is_right:
                known_good.record(checksum, device, settings.executor, runner.program)
    program, executable = runner.program, runner.program.executable
    clock.begin("done")
    report = LoadReport(
        model=contents.name,
        device=program.device.name,
        triton_kernels=executable.triton_kernels,
        library_calls=executable.library_calls,
        config_match=_match(contents.tuning, program),
        checked=known is None,
        builds=builds_so_far() - builds,
        fallbacks=executable.fallbacks,
        notes=[*notes, *executable.notes],
        phase_seconds=clock.seconds,
    )
    return LoadedModel(contents, runner, device, report)


def _checked(
    contents: Contents, tensors: list[Tensor], device: torch.device, settings: Settings
) -> tuple[FileRunner, bool]:
    """And whether it passed. A program checks its kernels, but leaves a near miss to a check of the whole."""
    settings.on_phase("check")
    with same_draws(device):
        check_types(contents.graph, tensors)
    runner = FileRunner(contents, tensors, settings)
    try:
        Expectation(contents.graph, tensors, device, tf32=False).check(runner.outputs_on(tensors, device), alone=False)
    except torch.OutOfMemoryError:
        runner.program.executable.notes.append("Memory was too short to check the model as a whole.")
        return runner, False
    except KernelError as error:
        if settings.strict:
            raise KernelError(f"The loaded model is wrong: {error}. Without strict=True it runs in ATen.") from None
        fallback = Fallback("failed", "model", "", f"with our kernels {error}")
    else:
        return runner, True
    del runner
    in_aten = Choices(frozenset(OPTIONS), lambda spec: ATEN)
    runner = FileRunner(contents, tensors, replace(settings, chooser=lambda key, found: in_aten))
    runner.program.executable.fallbacks.append(fallback)
    return runner, False


def find_device(wanted: str | torch.device | None, saved: str) -> torch.device:
    has_gpu = torch.cuda.is_available()
    try:
        device = torch.device((saved if has_gpu else "cpu") if wanted is None else wanted)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in DEVICE_TYPES:
        raise UsageError(f"Cannot load onto {wanted!r}. Give a device such as 'cpu', 'cuda' or 'cuda:1'.")
    if device.type == "cpu":
        return torch.device("cpu")
    if not has_gpu or (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"This machine has no device {device}. Load with device='cpu', or name a GPU that it has.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _match(tuning: Tuning, program: Program) -> str:
    """As for a tuned config: how much of what was saved is in use."""
    if program.device.is_gpu != (tuning.arch != "cpu"):
        return "none"
    if (program.device.name, program.device.arch) != (tuning.device, tuning.arch):
        return "other_device"
    return "exact" if program.executable.picks == tuning.picks else "partial"
