"""Remembers, in the disk cache, the tuning with which a whole file was right on this machine.

Its next load then checks nothing. `verified_cache` is for any plan, and spares only the checks of its kernels.
"""

from __future__ import annotations

import functools
import hashlib
import json
from pathlib import Path

import torch

from compiler.build import has_triton
from compiler.engine.program import Program
from compiler.ir.device import describe
from compiler.saved.contents import Tuning
from compiler.support import cache
from compiler.support.torch_private import fp32_precision


def find(checksum: str, device: torch.device, executor: str) -> Tuning | None:
    stored = cache.get(_key(checksum, device, executor))
    return Tuning.from_json(json.loads(stored)) if stored else None


def record(checksum: str, device: torch.device, executor: str, program: Program) -> None:
    if any(fallback.kind == "failed" for fallback in program.executable.fallbacks):
        return  # The record would keep a kernel in ATen for good, and with no word of why.
    tuning = Tuning.of(program.executable, program.device)
    cache.put(_key(checksum, device, executor), json.dumps(tuning.to_json()).encode())


def _key(checksum: str, device: torch.device, executor: str) -> str:
    """All that decides which kernels the file becomes, and what they compute."""
    found = describe(device)
    flags = [*(fp32_precision("cuda", kind) == "tf32" for kind in ("matmul", "conv")), str(torch.get_default_dtype())]
    facts = ["known good", checksum, found.name, found.arch, executor, flags, torch.__version__, _own_source()]
    if found.is_gpu and has_triton():
        from compiler.build.triton_private import toolchain

        facts += [repr(found), toolchain()]
    return json.dumps(facts)


@functools.cache
def _own_source() -> str:
    """A version number would miss an edited checkout."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
