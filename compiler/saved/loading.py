"""From a file to a running model, with no tracing and no tuning."""

from __future__ import annotations

import os
from pathlib import Path

import torch

from compiler.engine.inputs import default_modes
from compiler.engine.settings import Settings
from compiler.saved import container
from compiler.saved.all_sizes import AllSizes
from compiler.saved.checked_runner import CheckedRunner
from compiler.saved.contents import Contents
from compiler.saved.errors import InvalidError, SavedModelError
from compiler.saved.graphs import DEVICE_TYPES, UnknownOpError
from compiler.saved.model import Calls, LoadedModel, OneSize
from compiler.saved.ranges import Range
from compiler.support.errors import NbtuneError, UsageError, summarize
from compiler.support.files import as_path
from compiler.support.phase_clock import PhaseClock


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
    file, clock = as_path(path, "net.nbt"), PhaseClock()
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
    sizes = Range.from_json(description) if "branches" in description else None
    contents, notes = sizes.branches[0].contents if sizes else Contents.from_json(description), []
    device = find_device(wanted, contents.device_type if settings.executor == "auto" else "cpu")
    if device.type != contents.device_type:
        notes.append(f"It was saved on {contents.device_type}, so its tuning does not apply on {device.type}.")
        contents, sizes = contents.moved(device.type), sizes and sizes.moved(device.type)
    with default_modes(device):
        clock.begin("weights")
        tensors = contents.tensors(stored, device)
        del stored
        if sizes:
            calls: Calls = AllSizes(sizes, tensors, checksum, device, settings)
        else:
            calls = OneSize(contents, CheckedRunner(contents, tensors, checksum, device, settings), device)
    clock.begin("done")
    calls.report.notes[:0], calls.report.phase_seconds = notes, clock.seconds
    return LoadedModel(calls, device)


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
