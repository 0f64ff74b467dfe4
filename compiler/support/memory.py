"""Gives unused memory back to the GPU."""

import gc

import torch


def release_cached_memory(device: torch.device) -> None:
    """Call it before making tensors that stay: one placed in a large cached block would keep all of that."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def recover_memory(device: torch.device) -> None:
    """Also what only a cycle holds, such as the tensors in the traceback of a run that failed."""
    gc.collect()
    release_cached_memory(device)
