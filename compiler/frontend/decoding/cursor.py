"""Where a generation stands: one small tensor, which passes from the sampler to the step and on to the host."""

import torch
from torch import Tensor

from compiler.engine.buckets import rung

TOKEN, OFFSET, EMITTED, STATE = range(4)
"""A cursor's rows: what the next step reads, how many steps came before it, the latest token, and one of the below."""
INVALID, FINISHED, GOING = -1, 0, 1


def rows_for(batch: int) -> int:
    """The bucket of a batch size."""
    return rung(batch, 1 if batch <= 16 else 2)


def new_cursor(batch: int, rows: int, offset: int, device: torch.device) -> Tensor:
    """The rows beyond the batch count as finished."""
    states = [GOING] * batch + [FINISHED] * (rows - batch)
    return torch.tensor([[0] * rows, [offset] * rows, [0] * rows, states], device=device)
