"""Gives unused memory back to the GPU."""

import gc

import torch


def release_cached_memory(device: torch.device) -> None:
    """Call before allocating long-lived tensors: one placed in a large cached block would pin the whole block."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def recover_memory(device: torch.device) -> None:
    """Also frees tensors held only by reference cycles, such as those in a failed run's traceback."""
    gc.collect()
    release_cached_memory(device)
