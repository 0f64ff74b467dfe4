import gc
import weakref

import torch

import nbtune
from compiler.frontend import controller_of


def test_a_trials_weights_outlive_the_model(device):
    model, x = torch.nn.Linear(8, 8).to(device).eval(), torch.randn(4, 8, device=device)
    [program] = controller_of(nbtune.compile(model, x, strict=True)).programs
    memory, example = weakref.ref(model.weight.untyped_storage()), program.example()
    del model
    gc.collect()
    assert memory() is not None
    del example
    gc.collect()
    assert memory() is None
