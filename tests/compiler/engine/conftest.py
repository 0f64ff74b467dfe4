import copy

import pytest
import torch

from compiler.engine.passes import Passes
from compiler.engine.training_program import TrainingProgram
from tests.compiler.frontend.support import prepared


@pytest.fixture
def passes(monkeypatch):
    """Names each compiled pass that runs, since an eager answer would pass for a compiled one."""
    seen = []

    def counted(name):
        run = getattr(TrainingProgram, name)
        return lambda *args: (seen.append(name), run(*args))[1]

    for name in ("forward", "backward"):
        monkeypatch.setattr(TrainingProgram, name, counted(name))
    return seen


@pytest.fixture(autouse=True)
def static_buffers(monkeypatch):
    """As a CUDA graph does, each pass overwrites what it gave before."""
    run = Passes._run

    def run_in_place(self, half, directly):
        fresh = run(self, half, directly)
        buffers = vars(self).setdefault(f"buffers_{half}", fresh)
        return [old.copy_(new) for old, new in zip(buffers, fresh, strict=True)]

    if not torch.cuda.is_available():
        monkeypatch.setattr(Passes, "_run", run_in_place)


@pytest.fixture
def pair(passes):
    """Compiles a model strictly. Returns the drop-in, and an eager twin with weights of its own."""

    def prepare(model, *args, **options):
        twin = copy.deepcopy(model)
        fast, _ = prepared(model, *args, **options)
        passes.clear()
        return fast, twin

    return prepare
