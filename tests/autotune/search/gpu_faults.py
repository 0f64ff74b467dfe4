"""The real GPU timer, with two more variants that do real harm."""

import torch
import triton
import triton.language as tl

from autotune.workers.timer import KernelTimer, time_launch


@triton.jit
def write_far_away(pointer, offset):
    tl.store(pointer + offset, 1.0)


class HarmfulTimer(KernelTimer):
    def time_us(self, candidate):
        if candidate.variant == "illegal":
            tensor = torch.zeros(1, device="cuda")
            return time_launch(lambda: write_far_away[(1,)](tensor, -(1 << 40)))
        if candidate.variant == "greedy":
            torch.empty(1 << 42, device="cuda")
        return super().time_us(candidate)
