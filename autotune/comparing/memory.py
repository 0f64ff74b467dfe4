"""What another backend's CUDA graphs keep between calls."""

from __future__ import annotations

import torch

from compiler.support.memory import recover_memory


def pooled_bytes(device: torch.device) -> int:
    """The size of all CUDA graphs' pools. Torch counts most of that as free, though nothing else may use it."""
    recover_memory(device)
    segments = torch.cuda.memory_snapshot() if device.type == "cuda" else []
    return sum(
        each["total_size"] for each in segments if each["device"] == device.index and any(each["segment_pool_id"])
    )
