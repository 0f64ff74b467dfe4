"""Gives unused memory back to the GPU, and tells whether there is room."""

import gc
import math

import torch

from compiler.support.pacing import in_background


def release_cached_memory(device: torch.device) -> None:
    """Call before allocating long-lived tensors: one placed in a large cached block would pin the whole block."""
    if device.type == "cuda" and not in_background():  # There it would stall the calls that go on meanwhile.
        torch.cuda.empty_cache()


def allocated_bytes(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def free_bytes(device: torch.device) -> float:
    """With the blocks that torch has cached."""
    if device.type != "cuda":
        return math.inf
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def is_crowded(device: torch.device) -> bool:
    """A call needs no more than is in use already, so there is room for another while half is free."""
    if device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(device)
    return 2 * free < total


def recover_memory(device: torch.device) -> None:
    """Also frees tensors held only by reference cycles, such as those in a failed run's traceback."""
    gc.collect()
    release_cached_memory(device)
