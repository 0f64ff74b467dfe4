"""Compiles under a real limit on GPU memory, and prints what the report says. The limit is for a whole process."""

import json
from unittest import mock

import torch

import nbtune
from compiler.runtime.cuda_graph import CudaGraph
from compiler.support.memory import recover_memory

GIB = 1 << 30


def allow(nbytes):
    torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.get_device_properties(0).total_memory)


def pairwise(x):
    """Eager holds 1 GiB at once, and the reference twice that."""
    return (x[:, None] * x).tanh().mean(-1)


def outer(x):
    """Its result needs a block of 128 MiB."""
    return x[:4096, None] * x


def outcome(function=pairwise):
    recover_memory(torch.device("cuda"))  # A limit does not apply to blocks that an earlier run left cached.
    example, x = torch.rand(2, 1 << 14, device="cuda", dtype=torch.float16)
    fast = nbtune.compile(function, example, freeze=True, strict=True)
    torch.testing.assert_close(fast(x), function(x))
    return {"notes": fast.report.notes, "kernels": fast.report.triton_kernels, "fallbacks": len(fast.report.fallbacks)}


def record_with_no_memory(*arguments, record=CudaGraph.__init__):
    allow(1)
    try:
        record(*arguments)
    finally:
        allow(4 * GIB)


if __name__ == "__main__":
    allow(1.5 * GIB)
    checking = outcome()
    allow(4 * GIB)
    with mock.patch.object(CudaGraph, "__init__", record_with_no_memory):
        recording = outcome(outer)
    print(json.dumps({"checking": checking, "recording": recording, "afterwards": outcome()}))
