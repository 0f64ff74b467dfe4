"""A record in the disk cache of how a file ran right on this machine. It never travels with the file."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import json
from pathlib import Path

import torch

from compiler import cache
from compiler.device import describe
from compiler.saved.contents import Tuning
from compiler.torch_private import fp32_precision


def find(checksum: str, device: torch.device, executor: str) -> Tuning | None:
    stored = cache.get(_key(checksum, device, executor))
    return Tuning.from_json(json.loads(stored)) if stored else None


def record(checksum: str, device: torch.device, executor: str, tuning: Tuning) -> None:
    cache.put(_key(checksum, device, executor), json.dumps(tuning.to_json()).encode())


def _key(checksum: str, device: torch.device, executor: str) -> str:
    """All that decides which kernels the file becomes, and what they compute."""
    found = describe(device)
    flags = [*(fp32_precision("cuda", kind) == "tf32" for kind in ("matmul", "conv")), str(torch.get_default_dtype())]
    facts = ["proof", checksum, found.name, found.arch, executor, flags, torch.__version__, _own_source()]
    if found.is_gpu and importlib.util.find_spec("triton"):
        from compiler.build.triton_private import toolchain

        facts += [repr(found), toolchain()]
    return json.dumps(facts)


@functools.cache
def _own_source() -> str:
    """A version number would miss an edited checkout."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
