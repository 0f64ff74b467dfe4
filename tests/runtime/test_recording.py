"""A CUDA graph's memory is freed with its plan, and a failed recording leaves the process as it was."""

import gc
import weakref

import pytest
import torch

from compiler.candidate import Choices
from compiler.runtime.recording import Recording
from tests.support import Compiled


def test_a_plan_that_lost_is_freed_without_a_collection(device):
    program = Compiled(torch.tanh, [torch.randn(8, device=device)], device).program
    gc.disable()
    try:
        loser = weakref.ref(program.assemble(Choices()))
        assert loser() is None
    finally:
        gc.enable()


@pytest.mark.gpu
def test_after_a_failed_recording_memory_is_freed_and_random_numbers_are_drawn():
    device = torch.device("cuda", torch.cuda.current_device())
    with pytest.raises(RuntimeError):
        Recording(lambda: [torch.empty(1 << 28, device=device), torch.cuda.current_stream().synchronize()], device)
    assert gc.isenabled() and torch.rand(4, device=device).max() < 1
    gc.collect()
    torch.empty(1 << 28, device=device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() < 1 << 30
    assert Recording(lambda: [torch.ones(2, device=device)], device).outputs
