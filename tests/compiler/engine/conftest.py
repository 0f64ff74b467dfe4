import copy

import pytest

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
def as_on_a_gpu(cuda_graphs):
    pass


@pytest.fixture
def pair(passes):
    """Compiles a model strictly. Returns the drop-in, and an eager twin with weights of its own."""

    def prepare(model, *args, **options):
        twin = copy.deepcopy(model)
        fast, _ = prepared(model, *args, **options)
        passes.clear()
        return fast, twin

    return prepare
