"""The file: safetensors, with a JSON description and checksums of everything in its metadata."""

from __future__ import annotations

import errno
import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from compiler.ir.serialization import dtype_name
from compiler.saved.errors import SavedModelError, SavedModelNotFoundError
from compiler.support.file_kinds import CONFIG, LFS_POINTER, MODEL, kind_of_file
from compiler.support.files import replacing

FORMAT = 3
_ONE_SIZE_FORMAT = 2  # A file with no range needs nothing newer, so more releases read it.
_FORMAT_KEY, _MODEL_KEY, _CHECKSUM_KEY = "nbtune_format", "nbtune_model", "nbtune_sha256"


def write(path: Path, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """Returns the file's checksum. What was at `path` stays until the new file is whole."""
    stored = {name: _storable(tensor) for name, tensor in tensors.items()}
    text = json.dumps({**description, "tensors": _fingerprints(stored)}, separators=(",", ":"), allow_nan=False)
    number = FORMAT if "branches" in description else _ONE_SIZE_FORMAT
    metadata = {_FORMAT_KEY: str(number), _MODEL_KEY: text, _CHECKSUM_KEY: _checksum(text)}
    try:
        with replacing(path, MODEL) as draft:
            save_file(stored, draft, metadata)
    except (OSError, SafetensorError) as error:
        raise SavedModelError(
            f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. "
            "Nothing was changed. Save it somewhere else."
        ) from error
    return metadata[_CHECKSUM_KEY]


def read(path: Path) -> tuple[Any, dict[str, Tensor], str]:
    """The description, the tensors and the checksum. The tensors may lie in the file itself: copy what is kept."""
    try:
        if path.exists() and not path.is_file():
            raise OSError(errno.EINVAL, "It is not a regular file")
        found = kind_of_file(path)
    except OSError as error:
        kind = SavedModelNotFoundError if isinstance(error, FileNotFoundError) else SavedModelError
        raise kind(f"Cannot read {path}: {error.strerror}. Give a file that fast.save() wrote.") from None
    if found is LFS_POINTER:
        raise SavedModelError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    if found is CONFIG:
        raise SavedModelError(f"{path} is a tuned config, not a saved model. Give it to nbtune.compile as config=.")
    try:
        with safe_open(path, "pt") as opened:
            metadata = opened.metadata() or {}
            _check_format(path, metadata)
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (it is no dict)
    except (SafetensorError, OSError, RuntimeError):
        if found is MODEL:
            raise damaged(path, "it is cut short, or its header is broken") from None
        raise _foreign(path) from None
    text = metadata.get(_MODEL_KEY, "")
    if _checksum(text) != metadata.get(_CHECKSUM_KEY):
        raise damaged(path, "its description does not match its checksum")
    try:
        description = json.loads(text)
        fingerprints = description["tensors"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise damaged(path, "its description cannot be read") from None
    if fingerprints != _fingerprints(tensors):
        raise damaged(path, "its tensors do not match their checksums")
    return description, tensors, metadata[_CHECKSUM_KEY]


def damaged(path: Path, problem: str) -> SavedModelError:
    return SavedModelError(f"{path} is damaged: {problem}. Copy it again, or save the model again.")


def _foreign(path: Path) -> SavedModelError:
    return SavedModelError(f"{path} is not a saved nbtune model, or is damaged. Give a file that fast.save() wrote.")


def _check_format(path: Path, metadata: Mapping[str, str]) -> None:
    if not any(key.startswith("nbtune_") for key in metadata):
        raise _foreign(path)
    number = metadata.get(_FORMAT_KEY, "")
    if not (number.isdecimal() and len(number) < 10 and int(number)):
        raise damaged(path, "it has no format number")
    if int(number) > FORMAT:
        raise SavedModelError(f"{path} has format {number}, and this nbtune reads up to {FORMAT}. Upgrade nbtune.")


def _storable(tensor: Tensor) -> Tensor:
    """A copy, since safetensors takes no tensors that share memory."""
    copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return torch.view_as_real(copy) if copy.is_complex() else copy


def _fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, list[Any]]:
    return {
        name: [dtype_name(tensor.dtype), list(tensor.shape), zlib.crc32(_bytes_of(tensor))]
        for name, tensor in tensors.items()
    }


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
